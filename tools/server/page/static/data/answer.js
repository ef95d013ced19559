// Asks the model for an answer, and writes it into a conversation as it arrives.

import { streamChat } from "./api.js";
import { requestFields, settings } from "./settings.js";

/**
 * Answer the message with the id `parent`. With `start`, an earlier answer to it, continue that one's text.
 * Resolve to the new message, or to null if the model wrote nothing before it was stopped or failed.
 */
export async function answer(conversation, parent, start = null) {
  const { chosen } = conversation.header;
  const message = conversation.add({ parent, role: "assistant", finish: null, ...openingFrom(start) });
  const history = conversation.branch().filter((each) => each !== message || start);
  const body = { messages: chatMessages(history), return_sources: true, ...requestFields() };
  const controller = new AbortController();
  conversation.answering = { message, stop: () => controller.abort() };

  const meter = new SpeedMeter();
  let begun = false;
  try {
    for await (const chunk of streamChat(body, controller.signal)) {
      if (!extend(message, chunk, meter)) continue;
      conversation.save(message, ...(begun ? [] : [conversation.header]));
      begun = true;
    }
  } catch (error) {
    if (controller.signal.aborted) {
      message.finish ??= "stopped";
    } else if (message.finish === null) {
      conversation.failure = { error, parent, start };
    }
  }

  conversation.answering = null;
  if (begun) {
    conversation.save(message, conversation.header);
    return message;
  }
  conversation.discard(message, chosen);
  return null;
}

function openingFrom(start) {
  if (start === null) return { sources: [] };
  return { content: start.content, reasoning: start.reasoning, sources: start.sources && [...start.sources] };
}

/** Translate a branch for the API. Many templates insist that roles alternate, so two in a row are joined. */
function chatMessages(branch) {
  const system = settings.get("system");
  const messages = system.trim() ? [{ role: "system", content: system }] : [];
  for (const { role, content, reasoning } of branch) {
    if (messages.at(-1)?.role === role) {
      messages.at(-1).content += `\n\n${content}`;
    } else {
      messages.push({ role, content, ...(reasoning && { reasoning_content: reasoning }) });
    }
  }
  return messages;
}

/** Add a chunk to the message, and tell whether it brought anything. */
function extend(message, chunk, meter) {
  const { delta, sources, finish_reason: finish } = chunk.choices[0];
  if (!delta.content && !delta.reasoning_content && !sources?.length && !finish) return false;
  message.model = chunk.model;
  message.content += delta.content ?? "";
  message.reasoning += delta.reasoning_content ?? "";
  for (const source of sources ?? []) message.sources?.push(source);
  message.timings = chunk.timings ?? meter.count(sources?.length ?? 0);
  message.finish = finish ?? null;
  return true;
}

/** Estimates the server's timings, which come only with the last chunk. */
class SpeedMeter {
  #tokens = 0;
  #first = null;

  count(tokens) {
    this.#tokens += tokens;
    this.#first ??= { tokens, time: performance.now() };
    const seconds = (performance.now() - this.#first.time) / 1000;
    const speed = seconds < 0.25 ? null : (this.#tokens - this.#first.tokens) / seconds;
    return { predicted_n: this.#tokens, predicted_per_second: speed };
  }
}
