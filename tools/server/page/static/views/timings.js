// Words an answer's timings.

const whole = (number) => Math.round(number).toLocaleString();
const tokens = (count) => `${whole(count)} ${count === 1 ? "token" : "tokens"}`;
const speed = (rate) => `${Number(rate).toFixed(1)} tokens/s`;

export function timingsSummary({ predicted_n: count, predicted_per_second: rate }) {
  return [rate && speed(rate), count && tokens(count)].filter(Boolean).join(" · ");
}

/** Return lines on the model, the prompt, the drafts and the context. A stopped answer has only the first. */
export function timingsDetails(model, timings, context) {
  const lines = [`Model: ${model}`];
  if (timings.prompt_n === undefined) return lines;

  const rate = timings.prompt_per_second ? ` at ${speed(timings.prompt_per_second)}` : "";
  lines.push(`Prompt: ${tokens(timings.prompt_n)} read${rate}, ${whole(timings.cache_n)} from the cache`);
  if (timings.draft_n)
    lines.push(`Drafts: ${whole(timings.draft_n_accepted)} of ${tokens(timings.draft_n)} accepted`);
  const used = timings.cache_n + timings.prompt_n + timings.predicted_n;
  lines.push(`Context: ${context ? `${whole(used)} of ${tokens(context)}` : tokens(used)}`);
  return lines;
}
