// Shows a conversation's branch, and follows its end unless the user has scrolled away.

import { byId, setText } from "./dom.js";
import { MessageView } from "./message.js";
import { sentence } from "./notices.js";

const NEAR_END = 40; // pixels

export class Transcript {
  #scroller = byId("scroller");
  #list = byId("messages");
  #views = new Map(); // by the id of the message
  #following = true;
  #lastTop = 0;
  #isBusy = false;
  #actions;

  /** `actions` has those of a `MessageView`, and `retry`. */
  constructor(actions) {
    this.#actions = actions;
    byId("retry").onclick = actions.retry;
    byId("to-end").onclick = () => this.follow();
    this.#scroller.onscroll = () => this.#scrolled();
    // What the user unfolds or edits should stay where it is.
    this.#list.onclick = () => {
      if (!this.#isBusy) this.#following = false;
    };
    const observer = new ResizeObserver(() => (this.#following ? this.follow() : this.#scrolled()));
    observer.observe(this.#scroller);
    observer.observe(byId("transcript"));
  }

  show(conversation, { coloured, context }) {
    const branch = conversation.branch();
    const isBusy = (this.#isBusy = conversation.answering !== null);
    const views = new Map(
      branch.map(({ id }) => [id, this.#views.get(id) ?? new MessageView(this.#actions)]),
    );
    for (const [id, view] of this.#views) {
      if (!views.has(id)) view.root.remove();
    }
    this.#views = views;
    branch.forEach((message, index) => {
      const view = views.get(message.id);
      const isWriting = message === conversation.answering?.message;
      const isLast = index === branch.length - 1;
      view.show(message, {
        versions: conversation.versions(message),
        isLast,
        isWriting,
        isBusy,
        coloured,
        context,
      });
      if (!view.root.parentNode) this.#list.insertBefore(view.root, this.#list.children[index] ?? null);
    });

    const { failure } = conversation;
    byId("welcome").hidden = branch.length > 0;
    byId("unanswered").hidden = !failure && branch.at(-1)?.role !== "user";
    byId("unanswered").classList.toggle("failed", failure !== null);
    setText(byId("failure"), failure ? explain(failure.error) : "");
    setText(byId("retry"), failure ? "Try again" : "Answer this message");
  }

  viewOf(message) {
    return this.#views.get(message.id);
  }

  follow() {
    this.#following = true;
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }

  #scrolled() {
    const { scrollTop, scrollHeight, clientHeight } = this.#scroller;
    const below = scrollHeight - scrollTop - clientHeight;
    // Text that grows moves the end away, but only the user moves the top upwards.
    if (scrollTop < this.#lastTop && below > 1) this.#following = false;
    if (scrollTop > this.#lastTop && below < NEAR_END) this.#following = true;
    this.#lastTop = scrollTop;
    byId("to-end").hidden = this.#following || below < NEAR_END;
  }
}

/** Reword the errors whose message from the server is meant for a programmer. */
function explain(error) {
  if (error.status === 401) return "The server needs an API key, and has not been given the right one.";
  if (error.status === 429) return "The server is busy with other requests. Try again in a moment.";
  if (error.code === "context_length_exceeded") {
    return "This conversation is too long for the model's context. Shorten a message, or start a new chat.";
  }
  return sentence(error.message);
}
