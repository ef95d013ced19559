// Holds one conversation's tree of messages, and the branch of it that is shown.

import { newMessage } from "./records.js";

const TITLE_LENGTH = 80;

export class Conversation {
  answering = null; // while this tab writes an answer: its `message`, and a function to `stop` it
  failure = null; // after an answer has failed: its `error`, and the `parent` and `start` for a retry
  #messages = new Map(); // by id
  #families = new Map(); // from a parent's id to its children, oldest first
  #library;

  constructor(library, header, messages) {
    this.#library = library;
    this.header = header;
    for (const message of messages) this.adopt(message);
  }

  get id() {
    return this.header.id;
  }

  /** Return the chosen message with its ancestors, and below it the newest child at each level. */
  branch() {
    const seen = new Set(); // an imported file may hold a cycle
    let message = this.#messages.get(this.header.chosen);
    while (message && !seen.has(message)) {
      seen.add(message);
      message = this.#messages.get(message.parent);
    }
    const branch = [...seen].reverse();
    while ((message = this.#children(branch.at(-1)?.id ?? null).at(-1)) && !seen.has(message)) {
      seen.add(message);
      branch.push(message);
    }
    return branch;
  }

  /** Return the message and its siblings, oldest first. */
  versions(message) {
    return this.#children(message.parent);
  }

  choose(message) {
    this.header.chosen = message.id;
    this.failure = null;
    this.#library.save(this.header);
  }

  /** Show a new message. It is stored only by `save`. */
  add(fields) {
    const message = newMessage({ ...fields, conversation: this.id });
    this.#place(message);
    this.header.chosen = message.id;
    this.header.updated = message.created;
    this.header.title ||= titleFrom(message.content);
    this.failure = null;
    this.changed();
    return message;
  }

  /** Add a message that is complete, and store it. */
  write(fields) {
    const message = this.add(fields);
    this.save(message, this.header);
    return message;
  }

  /** Take back a message that was never stored, and show the branch of the id `chosen` again. */
  discard(message, chosen) {
    this.#messages.delete(message.id);
    this.#families.set(message.parent, this.#siblings(message));
    this.header.chosen = chosen;
    this.changed();
  }

  /** Take in a message from storage, or its latest state from another tab. */
  adopt(message) {
    if (message.id !== this.answering?.message.id) this.#place(message);
  }

  save(...records) {
    this.#library.save(...records);
  }

  changed() {
    this.#library.changed();
  }

  #place(message) {
    const family = [...this.#siblings(message), message].sort((a, b) => a.created - b.created);
    this.#messages.set(message.id, message);
    this.#families.set(message.parent, family);
  }

  #siblings(message) {
    return this.#children(message.parent).filter(({ id }) => id !== message.id);
  }

  #children(parent) {
    return this.#families.get(parent) ?? [];
  }
}

function titleFrom(text) {
  const words = text
    .trim()
    .slice(0, 4 * TITLE_LENGTH)
    .replace(/\s+/g, " ");
  return Array.from(words).slice(0, TITLE_LENGTH).join(""); // by code points, so that no emoji is cut in half
}
