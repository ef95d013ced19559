// Asks a question in a dialog. Unlike `prompt` and `confirm`, it lets an answer go on arriving meanwhile.

import { fromTemplate } from "./dom.js";

/**
 * Resolve to the text that was entered, or to null if the user cancelled.
 * Without `input`, the properties of a text field, the dialog asks only for consent.
 */
export function ask({ title, text = "", action, input = null }) {
  const parts = fromTemplate("question-template");
  parts.root.ariaLabel = parts.title.textContent = title;
  parts.text.textContent = text;
  parts.submit.textContent = action;
  parts.cancel.onclick = () => parts.root.close();
  if (input) Object.assign(parts.input, input);
  else parts.input.remove();

  document.body.append(parts.root);
  parts.root.showModal();
  parts.input.select();
  return new Promise((resolve) => {
    parts.root.onclose = () => {
      parts.root.remove();
      resolve(parts.root.returnValue === "yes" ? parts.input.value.trim() : null);
    };
  });
}
