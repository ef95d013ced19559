// Shows a text token by token, coloured by the drafter that supplied each.

import { element } from "./dom.js";

const DRAFTERS = new Map([
  [null, "not drafted"],
  ["lookup", "lookup"],
  ["ngram", "n-gram"],
  ["adapld", "AdaPLD"],
  ["recycled", "recycled"],
  ["model", "draft model"],
  ["head", "multi-token head"],
  ["prediction", "prediction"],
  ["grammar", "grammar"],
]);

export class TokensView {
  root = element("div", { className: "tokens" });

  /** Show the sources, which must start with those that were shown before. */
  show(sources) {
    for (const { text, drafter } of sources.slice(this.root.childElementCount)) {
      this.root.append(marked("span", drafter, text));
    }
  }
}

/** Return an item for each drafter that supplied any of the tokens, with their number. */
export function legendItems(sources) {
  const counts = new Map(Array.from(DRAFTERS.keys(), (drafter) => [drafter, 0]));
  for (const { drafter } of sources) counts.set(drafter, (counts.get(drafter) ?? 0) + 1);
  const used = [...counts].filter(([, count]) => count > 0);
  return used.map(([drafter, count]) =>
    marked("li", drafter, `${nameOf(drafter)} ${count.toLocaleString()}`),
  );
}

function marked(tag, drafter, text) {
  const made = element(tag, { title: nameOf(drafter) }, [text]);
  if (drafter !== null) made.dataset.drafter = drafter;
  return made;
}

function nameOf(drafter) {
  return DRAFTERS.get(drafter) ?? drafter;
}
