// Makes buttons copy text.

import { announce } from "./dom.js";
import { notifyOfError } from "./notices.js";

const SHOWN_MILLISECONDS = 1500;

export function copyOnClick(button, getText) {
  button.addEventListener("click", async () => {
    try {
      await copy(getText());
    } catch {
      notifyOfError(new Error("the browser refused to copy: select the text, and copy it yourself"));
      return;
    }
    announce("Copied");
    button.classList.add("copied");
    setTimeout(() => button.classList.remove("copied"), SHOWN_MILLISECONDS);
  });
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);

  // A page served over plain http has only the old way, and Safari's needs a selection.
  const focused = document.activeElement;
  const area = Object.assign(document.createElement("textarea"), { value: text, readOnly: true });
  area.className = "unseen";
  document.body.append(area);
  area.select();
  const copied = document.execCommand("copy");
  area.remove();
  focused.focus({ preventScroll: true });
  if (!copied) throw new Error("nothing was copied");
}
