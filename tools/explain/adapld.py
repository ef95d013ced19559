"""Draws AdaPLD's search for an anchor, and the tree that it builds from what followed the anchor."""

from ...refimpl import adapld
from ...refimpl.errors import Error
from ...refimpl.tree import Path, merge
from .picture import Cell, Picture, Span
from .reading import Vocabulary
from .spelling import SpellingMemory
from .tree import outline

EXAMPLE = "the dog ran to the park , the bird flew to a tree , we went to bed , and then the cat ran to"
LEAD = 3  # words shown before a candidate
NEAREST = 5  # words shown in the fallback
BAR = 14  # columns of a cosine of 1


def explain(text: str | None = None, threshold: float = 0.5) -> Picture:
    if not 0 <= threshold <= 1:
        raise Error(f"--threshold is a cosine: give one from 0 to 1, not {threshold}")
    words = Vocabulary()
    picture = Picture()
    tokens = words.read(EXAMPLE if text is None else text, "the text", least=3)
    memory = SpellingMemory(tokens, words.words)
    settings = adapld.Settings(threshold=threshold, copy_length=4, branches=4, confident=0.5)
    draft = adapld.draft(memory, settings)
    candidates = {position + 1: cosine for position, cosine in memory.compared.items()}

    picture.heading("Find the place in the past most like now", adapld.find_anchor)
    picture.say("""Spelling stands in for a model here. An embedding counts a word's pairs of letters, a
        state is a fading sum of embeddings, and the likeliest tokens after a word are those that have
        followed it.""")
    picture.line()
    marked = {*candidates, len(tokens) - 1}
    picture.flow(
        Span(f"[{words.show(token)}]", "mark") if position in marked else words.show(token)
        for position, token in enumerate(tokens)
    )
    picture.line()
    if draft is None or not draft.anchor.lexical:
        _draw_fallback(picture, memory, words, {tokens[position] for position in candidates}, threshold)
    if draft is None:
        picture.say("No word is near enough, so there is no draft.")
        return picture

    picture.say("""The newest token has no state yet. So the state just before it is compared with the state
        just before each match.""")
    rows: list[list[Cell]] = []
    for position, cosine in candidates.items():
        anchor = position == draft.anchor.position
        bar = Span(f"{cosine:.2f} {'■' * round(BAR * cosine)}", "good" if anchor else "plain")
        lead = words.phrase(tokens[max(position - LEAD, 0) : position])
        rows.append(
            [position, lead, Span(words.show(tokens[position]), "mark"), bar, Span("anchor" * anchor, "good")]
        )
    picture.table(["at", "after", "token", "state cosine"], rows)
    _draw_tree(picture, draft, memory, words, settings)
    return picture


def _draw_fallback(
    picture: Picture, memory: SpellingMemory, words: Vocabulary, found: set[int], threshold: float
) -> None:
    *past, newest = memory.tokens.tolist()
    cosines = dict(zip(past[1:], memory.token_cosines(newest)[1:], strict=True))
    picture.say("The newest token has no match after position 0, so look for words like it.")
    rows: list[list[Cell]] = []
    for token in sorted(cosines, key=cosines.__getitem__, reverse=True)[:NEAREST]:
        near = token in found
        verdict = f"{cosines[token]:.2f} {'>' if near else '≤'} {threshold:g}"
        rows.append([words.show(token), Span(verdict, "good" if near else "bad")])
    picture.table(["token", "embedding cosine"], rows)
    picture.line()


def _draw_tree(
    picture: Picture,
    draft: adapld.Draft,
    memory: SpellingMemory,
    words: Vocabulary,
    settings: adapld.Settings,
) -> None:
    sources: dict[Path, Span] = {
        draft.copy[:depth]: Span("copy", "good") for depth in range(1, len(draft.copy) + 1)
    }
    for branch in draft.branches:
        if (branch,) in sources:
            continue
        memory.compared = {}
        successor = draft.successor(branch)
        best = max(memory.compared.values(), default=None)
        if successor is not None:
            sources[branch,] = Span("branch", "mark")
            sources[branch, successor] = Span(f"successor: state cosine {best:.2f} ≥ {settings.confident}")
        else:
            reason = "no anchor" if best is None else f"{best:.2f} < {settings.confident}"
            sources[branch,] = Span(f"branch, with no successor: {reason}", "mark")

    picture.heading("Reuse what came after the anchor", adapld.draft)
    picture.say("""Copy what followed it, if it holds the very token. Branch on what the model thought
        likeliest there, and look up each branch in turn for one token more.""")
    tree = merge(int(memory.tokens[-1]), sources)
    lines = zip(outline(tree, words), tree.paths, strict=True)
    picture.table(["token", "source"], [[line, sources.get(path, "")] for line, path in lines])
