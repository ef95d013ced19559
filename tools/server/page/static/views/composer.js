// Runs the box in which the user writes, and keeps each conversation's draft across a reload.

import { byId, fitHeight, isComposing, isTouchScreen, submitOnEnter } from "./dom.js";

export class Composer {
  #area = byId("prompt");
  #draftKey = null;
  #isBusy = false;

  /** `actions` has the functions `send`, which takes the text, `stop` and `editLast`. */
  constructor(actions) {
    const area = this.#area;
    submitOnEnter(area);
    area.oninput = () => this.#edited();
    area.onkeydown = (event) => {
      if (event.key !== "ArrowUp" || area.value !== "" || isComposing(event)) return;
      event.preventDefault();
      actions.editLast();
    };
    area.form.onsubmit = (event) => {
      event.preventDefault();
      const text = area.value;
      if (this.#isBusy || text.trim() === "") return;
      area.value = "";
      this.#edited();
      actions.send(text);
    };
    byId("stop").onclick = actions.stop;
    addEventListener("resize", () => fitHeight(area));
  }

  /** Show the draft of the conversation with this id. A new chat's id is "". */
  show(id, isBusy) {
    if (this.#draftKey !== `tritspec.draft.${id}`) {
      const typedWhileLoading = this.#draftKey === null ? this.#area.value : "";
      this.#draftKey = `tritspec.draft.${id}`;
      this.#area.value = typedWhileLoading || (ifAllowed(() => sessionStorage.getItem(this.#draftKey)) ?? "");
      this.#edited();
    }
    if (this.#isBusy && !isBusy && document.activeElement === byId("stop")) this.focus();
    this.#isBusy = isBusy;
    byId("send").hidden = isBusy;
    byId("stop").hidden = !isBusy;
  }

  /** Take the focus, unless a keyboard would then cover the answer. */
  focus() {
    if (!isTouchScreen()) this.#area.focus();
  }

  #edited() {
    const text = this.#area.value;
    fitHeight(this.#area);
    byId("send").disabled = text.trim() === "";
    ifAllowed(() =>
      text ? sessionStorage.setItem(this.#draftKey, text) : sessionStorage.removeItem(this.#draftKey),
    );
  }
}

/** Use storage that may be blocked or full. The draft is still on the screen, so that is worth no warning. */
function ifAllowed(use) {
  try {
    return use();
  } catch {
    return null;
  }
}
