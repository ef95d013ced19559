// Colours code by what most languages share: comments, strings, numbers, keywords and calls.
// A real lexer for each language would have to run on the server, where it would slow the model.

import { element } from "./dom.js";

const MAX_CHARACTERS = 50_000; // past which the code stays plain

const HASH = /(?<!\S)#.*/;
const SLASHES = /\/\/.*|\/\*[^]*?(?:\*\/|$)/;
const COMMENTS = [
  [
    HASH,
    "python py sh bash shell zsh ruby rb perl r yaml yml toml ini make makefile dockerfile julia powershell",
  ],
  [SLASHES, "c h cpp c++ cuda cs csharp java kotlin scala swift go rust rs zig dart php"],
  [SLASHES, "javascript js jsx typescript ts tsx json jsonc"],
  [/\/\*[^]*?(?:\*\/|$)/, "css scss"],
  [/--.*/, "sql lua haskell"],
  [/<!--[^]*?(?:-->|$)/, "html xml svg vue"],
];
const STRING = /"""[^]*?(?:"""|$)|"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n]){0,200}'|`[^`]*`/;
const NUMBER = /\b\d[\w.]*/;
const WORD = /[A-Za-z_]\w*/;

const KEYWORDS = new Set(
  `and as assert async await bool break case catch char class const continue def default defer del do
  done double elif else end enum esac except export extends False false fi final finally float fn for
  from func function if impl import in include int interface is lambda let local loop match mut
  namespace new nil None not null or package pass private protected pub public raise return self static
  struct super switch then this throw trait True true try typedef typeof undefined use using var void
  while with yield AND AS BY CREATE DELETE FROM GROUP HAVING INSERT INTO JOIN LIMIT NOT NULL ON OR ORDER
  SELECT SET TABLE UPDATE VALUES WHERE`.split(/\s+/),
);

/** Return strings and spans whose texts add up to the code. */
export function highlighted(code, language) {
  const [comment] = COMMENTS.find(([, names]) => names.split(" ").includes(language.toLowerCase())) ?? [];
  if (!comment || code.length > MAX_CHARACTERS) return [code];

  const patterns = Object.entries({ comment, string: STRING, number: NUMBER, word: WORD });
  const lexer = new RegExp(patterns.map(([kind, { source }]) => `(?<${kind}>${source})`).join("|"), "g");
  const pieces = [];
  let end = 0;
  for (const match of code.matchAll(lexer)) {
    const kind = kindOf(match);
    if (kind === null) continue;
    pieces.push(code.slice(end, match.index), element("span", { className: kind }, [match[0]]));
    end = match.index + match[0].length;
  }
  return [...pieces, code.slice(end)];
}

function kindOf({ groups, input, index }) {
  if (!groups.word) return Object.keys(groups).find((kind) => groups[kind]);
  if (KEYWORDS.has(groups.word)) return "keyword";
  return input[index + groups.word.length] === "(" ? "call" : null;
}
