// Shows problems that belong to no message, above the transcript.

import { byId, fromTemplate, setText } from "./dom.js";

const shown = new Map(); // the parts of each topic's notice

/** Set the topic's notice, or with no text remove it. A dismissed one returns if its text changes. */
export function notify(topic, text) {
  if (!text) {
    shown.get(topic)?.root.remove();
    shown.delete(topic);
    return;
  }
  const parts = shown.get(topic) ?? fromTemplate("notice-template");
  shown.set(topic, parts);
  if (parts.text.textContent === text) return;
  setText(parts.text, text);
  parts.dismiss.onclick = () => parts.root.remove();
  byId("notices").append(parts.root);
}

export function notifyOfError(error) {
  notify("error", null);
  notify("error", sentence(error.message || error.name));
}

/** Say what is wrong with the browser's storage, if anything is. */
export function notifyOfStorage(library, settings) {
  const error = library.storageError;
  const cause =
    error?.name === "QuotaExceededError"
      ? "The browser's storage is full: delete some conversations."
      : `The browser's storage cannot be used (${error?.name}).`;
  notify("storage", error && `${cause} New messages last only as long as this tab, unless you export them.`);

  const count = library.unreadable.size;
  const unreadable = `This version of the page cannot read ${count} of the saved conversations.`;
  notify("unreadable", count && `${unreadable} They are left as they are, and an export includes them.`);
  notify(
    "settings",
    settings.anyUnsaved && "The browser refused to store the settings, so they last only for now.",
  );
}

/** Give an error's message a capital and a full stop. */
export function sentence(message) {
  return message.replace(/^[a-z](?=[a-z]* )/, (letter) => letter.toUpperCase()).replace(/\.?$/, ".");
}
