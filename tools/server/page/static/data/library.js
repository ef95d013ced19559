// Keeps the conversations in step with the database and with other tabs.
//
// A record that this version cannot read is never shown, changed or dropped, and an export includes it.

import { Conversation } from "./conversation.js";
import * as database from "./database.js";
import { isHeader, isMessage, newHeader } from "./records.js";

const SAVE_MILLISECONDS = 500; // between two writes while an answer grows

/** Fires "change" when anything has changed, and "list" first if a header has. */
export class Library extends EventTarget {
  unreadable = new Set(); // the ids of the conversations that are left out of the list
  storageError = null; // why the database last failed, until a write succeeds
  #headers = new Map();
  #opened = new Map();
  #unsaved = new Map(); // from each record to the number of its latest change
  #changes = 0;
  #timer = null;
  #tabs = new BroadcastChannel("tritspec");

  constructor() {
    super();
    this.#tabs.onmessage = ({ data }) => {
      if (data.saved) this.#adopt(data.saved);
      if (data.removed) this.#forget(data.removed);
    };
  }

  /** The headers, newest first. */
  get headers() {
    return [...this.#headers.values()].sort((a, b) => b.updated - a.updated);
  }

  /** Whether closing the tab would lose something. */
  get atRisk() {
    return this.storageError !== null && this.#unsaved.size > 0;
  }

  has(id) {
    return this.#headers.has(id);
  }

  async load() {
    try {
      this.#adopt({ conversations: await database.readHeaders(), messages: [] });
    } catch (error) {
      this.storageError = error;
      this.changed();
    }
  }

  /** Start a conversation. It joins the list with its first message. */
  create() {
    const conversation = new Conversation(this, newHeader(), []);
    this.#opened.set(conversation.id, conversation);
    return conversation;
  }

  async open(id) {
    if (!this.has(id)) throw new Error("that conversation is not in this browser");
    if (!this.#opened.has(id)) {
      const messages = await database.readMessages(id);
      if (!messages.every(isMessage)) {
        throw new Error("this version of the page cannot read that conversation, and has left it as it is");
      }
      // Another call may have opened it meanwhile.
      if (!this.#opened.has(id))
        this.#opened.set(id, new Conversation(this, this.#headers.get(id), messages));
    }
    return this.#opened.get(id);
  }

  rename(id, title) {
    if (this.has(id)) this.save(Object.assign(this.#headers.get(id), { title }));
  }

  async remove(id) {
    const header = this.#headers.get(id);
    this.#forget(id);
    try {
      await database.remove(id);
    } catch (error) {
      this.#adopt({ conversations: [header], messages: [] });
      throw error;
    }
    this.#tabs.postMessage({ removed: id });
    await this.flush(); // there may be room now
  }

  /** Store the records: at once if a header or a finished message is among them, and otherwise soon. */
  save(...records) {
    for (const record of records) {
      const id = conversationOf(record);
      if (!this.#opened.has(id) && !this.has(id)) return; // it has been deleted
      this.#unsaved.set(record, ++this.#changes);
      if (record.id === id) this.#headers.set(id, record);
    }
    if (records.every((record) => record.finish === null)) {
      this.#timer ??= setTimeout(() => this.flush(), SAVE_MILLISECONDS);
    } else {
      this.flush();
    }
    this.changed({ list: records.some(isHeader) });
  }

  /** Write all that is unsaved in one transaction, so that no message is stored without its parent. */
  async flush() {
    clearTimeout(this.#timer);
    this.#timer = null;
    if (this.#unsaved.size === 0) return;
    const writing = new Map(this.#unsaved);
    const saved = byStore([...writing.keys()]);
    try {
      await database.put(saved);
      for (const [record, change] of writing) {
        if (this.#unsaved.get(record) === change) this.#unsaved.delete(record);
      }
      this.storageError = null;
      this.#tabs.postMessage({ saved });
    } catch (error) {
      this.storageError = error;
    }
    this.changed();
  }

  /** Return the text of a file with every record, even those that could not be stored. */
  async export() {
    const unsaved = byStore([...this.#unsaved.keys()]);
    const stored = await database.readEverything().catch((error) => {
      if (!this.atRisk) throw error;
      return byStore([]);
    });
    const merged = (store) => {
      const records = [...stored[store], ...unsaved[store]];
      return [...new Map(records.map((record) => [record.id, record])).values()];
    };
    return JSON.stringify({ conversations: merged("conversations"), messages: merged("messages") });
  }

  /** Add the records of an exported file that are not here yet. */
  async import(text) {
    await database.addMissing(recordsOfFile(text));
    const saved = await database.readEverything();
    this.#adopt(saved);
    this.#tabs.postMessage({ saved });
  }

  changed({ list = false } = {}) {
    if (list) this.dispatchEvent(new Event("list"));
    this.dispatchEvent(new Event("change"));
  }

  /** Take in stored records. An open conversation stays on the branch that this tab shows. */
  #adopt({ conversations, messages }) {
    for (const header of conversations) {
      if (!isHeader(header)) {
        this.unreadable.add(header.id);
        this.#forget(header.id);
        continue;
      }
      const shown = this.#opened.get(header.id)?.header;
      this.#headers.set(header.id, shown ? Object.assign(shown, header, { chosen: shown.chosen }) : header);
    }
    const unsaved = new Set(Array.from(this.#unsaved.keys(), (record) => record.id));
    for (const message of messages.filter(isMessage)) {
      if (!unsaved.has(message.id)) this.#opened.get(message.conversation)?.adopt(message);
    }
    this.changed({ list: conversations.length > 0 });
  }

  #forget(id) {
    this.#opened.get(id)?.answering?.stop();
    this.#opened.delete(id);
    this.#headers.delete(id);
    for (const record of this.#unsaved.keys()) {
      if (conversationOf(record) === id) this.#unsaved.delete(record);
    }
    this.changed({ list: true });
  }
}

function conversationOf(record) {
  return record.conversation ?? record.id;
}

function byStore(records) {
  return {
    conversations: records.filter((record) => !record.conversation),
    messages: records.filter((record) => record.conversation),
  };
}

function recordsOfFile(text) {
  try {
    const { conversations, messages } = JSON.parse(text);
    if ([...conversations, ...messages].every((record) => typeof record.id === "string")) {
      return { conversations, messages };
    }
  } catch {
    // Whatever is wrong with the file, the remedy is the same.
  }
  throw new Error("nothing was imported: choose a file that this page has exported");
}
