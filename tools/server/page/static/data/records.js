// Defines the stored format, which is also that of an exported file.
//
// A conversation is a header and a tree of messages, each a record of its own. To edit, regenerate or
// continue is to add a sibling. So only the tab that made a message writes it, and two tabs cannot conflict.

const VERSION = 1;

const isString = (value) => typeof value === "string";
const isId = (value) => isString(value) && /^\w+$/.test(value);
const orNull = (check) => (value) => value === null || check(value);
const isSource = (value) => isString(value?.text) && orNull(isString)(value.drafter);

const HEADER = {
  id: isId,
  title: isString,
  updated: Number.isFinite, // in milliseconds since 1970
  chosen: orNull(isId), // a message on the branch that was last shown
};

const MESSAGE = {
  id: isId,
  conversation: isId,
  parent: orNull(isId),
  created: Number.isFinite,
  role: (value) => value === "user" || value === "assistant",
  content: isString,
  reasoning: isString,
  finish: orNull(isString), // the API's finish_reason, or "stopped", or null for an unfinished answer
  model: orNull(isString),
  timings: (value) => typeof value === "object", // the API's, or null
  sources: orNull((value) => Array.isArray(value) && value.every(isSource)), // the API's
};

export const isHeader = (record) => matches(HEADER, record);
export const isMessage = (record) => matches(MESSAGE, record);

function matches(fields, record) {
  return record?.version === VERSION && Object.entries(fields).every(([name, check]) => check(record[name]));
}

export function newHeader() {
  return { version: VERSION, id: newId(), title: "", updated: Date.now(), chosen: null };
}

/** Make a message from `fields`, which give at least its conversation, parent and role. */
export function newMessage(fields) {
  const blank = { content: "", reasoning: "", finish: "stop", model: null, timings: null, sources: null };
  return { ...blank, ...fields, version: VERSION, id: newId(), created: Date.now() };
}

/** Return 128 random bits in hex. A page served over plain http has no `crypto.randomUUID`. */
export function newId() {
  const words = crypto.getRandomValues(new Uint32Array(4));
  return Array.from(words, (word) => word.toString(16).padStart(8, "0")).join("");
}
