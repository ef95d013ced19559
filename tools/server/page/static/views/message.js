// Shows one message, with its reasoning, its buttons and its editor.

import { copyOnClick } from "./clipboard.js";
import { fitHeight, fromTemplate, isComposing, setText, submitOnEnter } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { timingsDetails, timingsSummary } from "./timings.js";
import { legendItems, TokensView } from "./tokens.js";

const NOTES = new Map([
  [null, "This answer is unfinished."],
  ["stopped", "You stopped this answer."],
  ["length", "This answer was cut off: it reached the limit on tokens, or filled the model's context."],
]);

export class MessageView {
  #parts = fromTemplate("message-template");
  #content = new AnswerText(this.#parts.content, false);
  #reasoning = new AnswerText(this.#parts.reasoning, true);
  #foldedByUser = false;
  #legendTokens = 0;
  #message;
  #state;
  #key;

  /** `actions` has the functions `edit`, `regenerate`, `carryOn` and `choose`, which each take a message. */
  constructor(actions) {
    const parts = this.#parts;
    this.root = parts.root;
    copyOnClick(parts.copy, () => this.#message.content);
    parts.edit.onclick = () => this.startEditing();
    parts.regenerate.onclick = () => actions.regenerate(this.#message);
    parts.carryOn.onclick = () => actions.carryOn(this.#message);
    parts.previous.onclick = () => actions.choose(this.#version(-1), "previous");
    parts.next.onclick = () => actions.choose(this.#version(1), "next");
    parts.foldTitle.onclick = () => (this.#foldedByUser = true);
    parts.fold.ontoggle = () => this.show(this.#message, this.#state);
    parts.speed.onclick = () => {
      parts.details.hidden = !parts.details.hidden;
      parts.speed.ariaExpanded = String(!parts.details.hidden);
      parts.details.scrollIntoView({ block: "nearest" });
    };
    this.#wireEditor(actions);
  }

  /**
   * `state` has the message's `versions` and the model's `context`. It tells whether this message `isLast`
   * and `isWriting`, whether its conversation `isBusy`, and whether tokens are `coloured`.
   */
  show(message, state) {
    // Only an answer that is being written changes in place, so most of a long conversation is skipped.
    const key = JSON.stringify({ ...state, versions: state.versions.length, open: this.#parts.fold.open });
    const isShown = message === this.#message && key === this.#key && !state.isWriting;
    this.#message = message;
    this.#state = state;
    this.#key = key;
    if (isShown) return;

    this.root.className = `message ${message.role}`;
    this.root.ariaBusy = String(state.isWriting);
    setText(this.#parts.author, message.role === "user" ? "You" : "Assistant");
    if (message.role === "user") setText(this.#parts.content, message.content);
    else this.#showAnswer(message, state);
    this.#showButtons(message, state);
  }

  startEditing() {
    const { draft, submit } = this.#parts;
    submit.textContent = this.#message.role === "user" ? "Send" : "Save";
    draft.value = this.#message.content;
    this.#setEditing(true);
    fitHeight(draft);
    draft.focus();
  }

  /** Resolve to an answer as it reads on the screen, without Markdown's marks. */
  async spokenText() {
    await this.#content.markdown.caughtUp();
    const { content, note, noteText } = this.#parts;
    return `${content.innerText}\n${note.hidden ? "" : noteText.textContent}`;
  }

  /** Focus the "previous" or the "next" button, or at the end of the versions the other one. */
  focusVersionButton(name) {
    const buttons = [this.#parts[name], this.#parts.previous, this.#parts.next];
    buttons.find((button) => !button.disabled)?.focus();
  }

  #showAnswer(message, { isWriting, isLast, isBusy, coloured, context }) {
    const parts = this.#parts;
    const asTokens = coloured && message.sources?.length > 0;
    const isThinking = isWriting && message.content === "";
    this.#content.show(message, asTokens);
    parts.waiting.hidden = !isThinking || message.reasoning !== "";

    parts.fold.hidden = message.reasoning.trim() === "";
    setText(parts.foldTitle, isThinking ? "Thinking…" : "Reasoning");
    if (!this.#foldedByUser) parts.fold.open = isThinking && !parts.fold.hidden;
    if (parts.fold.open) this.#reasoning.show(message, asTokens);

    parts.legend.hidden = !asTokens;
    if (asTokens && this.#legendTokens !== message.sources.length) {
      this.#legendTokens = message.sources.length;
      parts.legend.replaceChildren(...legendItems(message.sources));
    }

    const note = NOTES.get(message.finish) ?? (message.content ? "" : "The model gave no answer.");
    parts.note.hidden = isWriting || note === "";
    setText(parts.noteText, note);
    parts.carryOn.hidden = !isLast || isBusy || message.content === "";

    setText(parts.speed, timingsSummary(message.timings ?? {}));
    setText(parts.details, timingsDetails(message.model, message.timings ?? {}, context).join("\n"));
  }

  #showButtons(message, { versions, isBusy }) {
    const parts = this.#parts;
    const index = versions.indexOf(message);
    parts.versions.hidden = versions.length < 2;
    setText(parts.version, `${index + 1} / ${versions.length}`);
    parts.previous.disabled = isBusy || index === 0;
    parts.next.disabled = isBusy || index === versions.length - 1;
    parts.edit.disabled = parts.regenerate.disabled = parts.submit.disabled = isBusy;
    parts.regenerate.hidden = message.role === "user";
    parts.speed.hidden = parts.speed.textContent === "";
  }

  #version(step) {
    const { versions } = this.#state;
    return versions[versions.indexOf(this.#message) + step];
  }

  #wireEditor(actions) {
    const { editor, draft, cancel, edit } = this.#parts;
    submitOnEnter(draft);
    draft.oninput = () => fitHeight(draft);
    cancel.onclick = () => {
      this.#setEditing(false);
      edit.focus();
    };
    editor.onkeydown = (event) => {
      if (event.key !== "Escape" || isComposing(event)) return;
      event.stopPropagation(); // or it would stop an answer too
      cancel.click();
    };
    editor.onsubmit = (event) => {
      event.preventDefault();
      if (this.#state.isBusy || draft.value.trim() === "") return;
      this.#setEditing(false);
      actions.edit(this.#message, draft.value);
    };
  }

  #setEditing(editing) {
    this.#parts.editor.hidden = !editing;
    this.#parts.content.hidden = this.#parts.footer.hidden = editing;
  }
}

/** Shows an answer's content or its reasoning, as Markdown or as tokens. */
class AnswerText {
  markdown = new MarkdownView();
  #tokens = new TokensView();
  #container;
  #isReasoning;

  constructor(container, isReasoning) {
    this.#container = container;
    this.#isReasoning = isReasoning;
  }

  show(message, asTokens) {
    const view = asTokens ? this.#tokens : this.markdown;
    if (!view.root.parentNode) this.#container.replaceChildren(view.root);
    if (asTokens) view.show(message.sources.filter((source) => source.reasoning === this.#isReasoning));
    else view.show(this.#isReasoning ? message.reasoning : message.content, message.finish === null);
  }
}
