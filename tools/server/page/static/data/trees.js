// Has the server parse Markdown, one request at a time. Texts that are waiting share the next request.

import { fetchTrees } from "./api.js";

// Well under the server's limits, so that the end of a long conversation is soon on the screen.
const BATCH_TEXTS = 64;
const BATCH_CHARACTERS = 20_000;

const waiting = [];
let sending = false;

/** Resolve to the top-level nodes of the text, or to null if it is past the server's limits. */
export function parseMarkdown(text) {
  if (!sending) queueMicrotask(sendAll);
  sending = true;
  return new Promise((resolve, reject) => waiting.push({ text, resolve, reject }));
}

async function sendAll() {
  while (waiting.length) await send(nextBatch());
  sending = false;
}

/** Take the newest texts first. */
function nextBatch() {
  const batch = [];
  let characters = 0;
  while (waiting.length && batch.length < BATCH_TEXTS && characters < BATCH_CHARACTERS) {
    batch.push(waiting.pop());
    characters += batch.at(-1).text.length;
  }
  return batch;
}

async function send(batch) {
  try {
    const trees = await fetchTrees(batch.map((job) => job.text));
    batch.forEach((job, index) => job.resolve(trees[index]));
  } catch (error) {
    for (const job of batch) {
      if (error.status !== 413) job.reject(error);
      else if (batch.length === 1) job.resolve(null);
      else await send([job]); // so that one text does not spoil the others
    }
  }
}
