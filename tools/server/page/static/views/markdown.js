// Shows a text that may still grow, as Markdown.
//
// The server parses it, beside the model, so it is asked for little: only for the last blocks, and only when
// more than words has arrived. Words are appended as they are. If parsing fails, the text shows unparsed.

import { parseMarkdown } from "../data/trees.js";
import { element, setText } from "./dom.js";
import { build, rebuild } from "./nodes.js";

const PAUSE_MILLISECONDS = 150; // between two parses of a growing text
// The last block may yet join the one before it, as "2" joins a list when it becomes "2. Stir".
const OPEN_BLOCKS = 2;
const MORE_THAN_WORDS = /[^\p{L}\p{M}\p{N} ,']/u;
const TEXT_BLOCKS = "p, li, h3, h4, h5, h6, pre > code, td";

export class MarkdownView {
  root = element("div", { className: "markdown" });
  #tail = element("span", { className: "tail" }); // the text that is not parsed yet
  #text = "";
  #growing = false;
  #blocks = []; // each has the `json` of its node, and its `element`
  #parsed = 0; // characters that the blocks stand for
  #settled = { blocks: 0, characters: 0 }; // what no further text can change
  #failure = null; // of the last parse: "passing", or "lasting" for a text past the server's limits
  #parsing = null;

  /** Show the text, which must start with the text that was shown before. */
  show(text, growing) {
    if (text !== this.#text) {
      this.#text = text;
      this.#showTail();
    }
    this.#growing = growing;
    if (!this.#parsing && this.#isBehind()) this.#parsing = this.#catchUp();
  }

  /** Resolve when the parses that are due have been shown. */
  async caughtUp() {
    await this.#parsing;
  }

  /** Return the text after the parsed part, with any space at that one's end, which the parser drops. */
  #unparsed() {
    return this.#text.slice(this.#text.slice(0, this.#parsed).trimEnd().length);
  }

  #isBehind() {
    if (this.#parsed === this.#text.length || this.#failure === "lasting") return false;
    return !this.#growing || this.#parsed === 0 || MORE_THAN_WORDS.test(this.#unparsed());
  }

  async #catchUp() {
    do {
      await this.#parse();
      this.#showTail();
      if (this.#growing) await new Promise((resolve) => setTimeout(resolve, PAUSE_MILLISECONDS));
    } while (!this.#failure && this.#isBehind()); // after a failure, the next call of `show` tries again
    this.#parsing = null;
  }

  async #parse() {
    const from = this.#settled;
    const source = this.#text.slice(from.characters);
    let nodes;
    try {
      nodes = await parseMarkdown(source);
      this.#failure = nodes ? null : "lasting";
    } catch {
      this.#failure = "passing";
    }
    if (this.#failure) return;

    this.#replaceBlocks(from.blocks, nodes);
    this.#parsed = from.characters + source.length;
    if (nodes.length > OPEN_BLOCKS) {
      const characters = from.characters + startOfLine(source, nodes.at(-OPEN_BLOCKS).line);
      this.#settled = { blocks: this.#blocks.length - OPEN_BLOCKS, characters };
    }
  }

  /** Keep the element of each block that is as it was, and with it any selection or focus inside. */
  #replaceBlocks(first, nodes) {
    nodes.forEach((node, offset) => {
      const json = JSON.stringify({ ...node, line: undefined });
      const old = this.#blocks[first + offset];
      if (old?.json === json) return;
      const shown = old ? rebuild(old.element, node) : this.root.appendChild(build(node));
      this.#blocks[first + offset] = { json, element: shown };
    });
    for (const block of this.#blocks.splice(first + nodes.length)) block.element.remove();
  }

  #showTail() {
    const last = this.#blocks.at(-1)?.element;
    if (this.#parsed === this.#text.length) {
      this.#tail.remove();
    } else if (this.#failure || !last) {
      setText(this.#tail, this.#unparsed());
      if (this.root.lastChild !== this.#tail) this.root.append(this.#tail);
    } else {
      // Only the parser can tell where a new line belongs.
      setText(this.#tail, this.#unparsed().split("\n", 1)[0]);
      ([...last.querySelectorAll(TEXT_BLOCKS)].at(-1) ?? last).append(this.#tail);
    }
  }
}

function startOfLine(text, line) {
  const lineBreak = [...text.matchAll(/\r\n?|\n/g)][line - 1];
  return lineBreak.index + lineBreak[0].length;
}
