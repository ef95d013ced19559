// Calls the server. The paths are relative, so the page also works under a proxy's prefix.

import { settings } from "./settings.js";

/** Says why a call failed. The status is 0 if the server gave none. */
export class ApiError extends Error {
  constructor(message, status = 0, code = null) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

export async function fetchModel() {
  const response = await call("v1/models");
  return (await response.json()).data[0];
}

export async function fetchTrees(texts) {
  const response = await call("page/markdown", { texts });
  return (await response.json()).trees;
}

/** Yield the chunks of a streamed chat completion, and throw if the stream ends too soon. */
export async function* streamChat(body, signal) {
  const response = await call("v1/chat/completions", { ...body, stream: true }, signal);
  for await (const line of lines(response.body)) {
    if (line === "data: [DONE]") return;
    if (!line.startsWith("data: ")) continue;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw new ApiError(chunk.error.message, 0, chunk.error.code);
    yield chunk;
  }
  throw new ApiError("the connection to the server was lost");
}

async function call(path, body, signal) {
  const key = settings.get("api_key");
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const request = body
    ? {
        method: "POST",
        headers: { ...headers, "Content-Type": "application/json" },
        body: JSON.stringify(body),
      }
    : { headers };
  const response = await fetch(path, { ...request, signal }).catch(() => {
    throw new ApiError("the server cannot be reached: check that it is running");
  });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null); // a proxy's refusal is no JSON
  const message = refusal?.error?.message ?? `the server answered with status ${response.status}`;
  throw new ApiError(message, response.status, refusal?.error?.code);
}

/** Yield the whole lines of a body, until it ends or breaks off. */
async function* lines(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const parts = (partial + value).split("\n");
    partial = parts.pop();
    yield* parts;
  }
}
