// Builds elements from the server's Markdown trees. Only the tags and attributes that are named here can
// result, and none of them loads anything.

import { copyOnClick } from "./clipboard.js";
import { element, fromTemplate } from "./dom.js";
import { highlighted } from "./highlight.js";

const PLAIN_TAGS = new Set("p blockquote ul li hr br em strong s code thead tbody tr".split(" "));
const PROTOCOLS = new Set(["http:", "https:", "mailto:"]);
const BARE_URL = /(https?:\/\/(?:[^\s<>"()]|\(\w*\))*(?:[\w/=#-]|\(\w*\)))/;

export function build(node, inLink = false) {
  if (typeof node === "string") return inLink ? node : withLinks(node);

  const verbatim = inLink || node.tag === "a" || node.tag === "code";
  const children = (node.children ?? []).map((child) => build(child, verbatim));
  switch (node.tag) {
    case "a":
      return link(node.href, children);
    case "img":
      return link(node.src, [`Image: ${node.text || node.src}`]);
    case "pre":
      return codeBlock(node);
    case "math":
      return element("span", { className: "math" }, [node.text]);
    case "ol":
      return element("ol", { start: node.start ?? 1 }, children);
    case "table":
      return element("div", { className: "table", tabIndex: 0 }, [element("table", {}, children)]);
    case "th":
    case "td":
      return element(node.tag, { className: node.style?.match(/center|right/)?.[0] ?? "" }, children);
  }
  if (/^h[1-6]$/.test(node.tag)) {
    // The page has the first two levels, by which a screen reader moves from message to message.
    return element(`h${Math.min(6, Number(node.tag[1]) + 2)}`, {}, children);
  }
  return element(PLAIN_TAGS.has(node.tag) ? node.tag : "span", {}, children);
}

/** Replace an element that `build` made, and return the new one. */
export function rebuild(old, node) {
  if (node.tag === "pre" && old.className === "code") {
    // A block of code that grows keeps its scroll position, and its button stays under the pointer.
    showCode(old, node);
    return old;
  }
  const made = build(node);
  old.replaceWith(made);
  return made;
}

/** Make a link if the address is whole and of a harmless kind, and otherwise keep only the text. */
function link(address, children) {
  const url = URL.canParse(address) ? new URL(address) : null;
  if (!PROTOCOLS.has(url?.protocol)) return element("span", {}, children);
  return element(
    "a",
    { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer" },
    children,
  );
}

function withLinks(text) {
  const fragment = new DocumentFragment();
  text.split(BARE_URL).forEach((piece, index) => fragment.append(index % 2 ? link(piece, [piece]) : piece));
  return fragment;
}

function codeBlock(node) {
  const { root, copy, code } = fromTemplate("code-template");
  copyOnClick(copy, () => code.textContent);
  showCode(root, node);
  return root;
}

function showCode(block, { text, language }) {
  block.querySelector(".language").textContent = language;
  block.querySelector("code").replaceChildren(...highlighted(text.replace(/\n$/, ""), language));
}
