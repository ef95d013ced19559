// Keeps the settings in localStorage. Each is a string under a key of its own, so that two tabs never undo
// each other's changes. An empty string means the default.

import { newId } from "./records.js";

const PREFIX = "tritspec.";
const NUMBERS = [
  "temperature",
  "top_k",
  "top_p",
  "min_p",
  "repetition_penalty",
  "presence_penalty",
  "frequency_penalty",
  "max_tokens",
  "seed",
];

class Settings extends EventTarget {
  #unsaved = new Map(); // what the browser refused to store, which then lasts as long as the tab

  constructor() {
    super();
    addEventListener("storage", () => this.dispatchEvent(new Event("change")));
  }

  get anyUnsaved() {
    return this.#unsaved.size > 0;
  }

  get(name) {
    try {
      return this.#unsaved.get(name) ?? localStorage.getItem(PREFIX + name) ?? "";
    } catch {
      return ""; // the user has blocked storage
    }
  }

  set(name, value) {
    try {
      localStorage.setItem(PREFIX + name, value);
      this.#unsaved.delete(name);
    } catch {
      this.#unsaved.set(name, value);
    }
    this.dispatchEvent(new Event("change"));
  }
}

export const settings = new Settings();

/** Return the fields that the settings add to a chat request. */
export function requestFields() {
  if (!settings.get("cache_salt")) settings.set("cache_salt", newId());
  const fields = { cache_salt: settings.get("cache_salt") };
  for (const name of NUMBERS) {
    if (settings.get(name)) fields[name] = Number(settings.get(name));
  }
  if (settings.get("thinking")) fields.enable_thinking = settings.get("thinking") === "on";
  return fields;
}
