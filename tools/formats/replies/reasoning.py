"""Lists the ways in which models set their reasoning apart from their answer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str
    gap: str  # what the model writes between the closer and its answer
    answer_closer: str = ""
    answer_opener: str = ""  # before a text, with or without reasoning, but not before a call
    by_default: bool = True  # whether the model may reason without being asked to

    def is_used_by(self, template: str) -> bool:
        """Tell whether a template's source mentions this format."""
        mentioned = self.opener.strip() in template or self.closer in template
        return mentioned and self.answer_closer in template and self.answer_opener in template


FORMATS = (
    ReasoningFormat("<think>", "</think>", "<response>", "</response>", by_default=False),  # Granite 3.3
    ReasoningFormat("<think>", "</think>", "\n\n"),  # Qwen3, SmolLM3 and DeepSeek-R1's distillations
    ReasoningFormat("[THINK]", "[/THINK]", ""),  # Ministral 3 and Magistral
    ReasoningFormat("<|channel>thought\n", "<channel|>", ""),  # Gemma 4
    ReasoningFormat(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        "",
        answer_opener="<|channel|>final<|message|>",
    ),
)


def reasoning_format(template: str) -> ReasoningFormat | None:
    return next((each for each in FORMATS if each.is_used_by(template)), None)
