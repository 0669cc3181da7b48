"""Joins one text, or a pair, with the special tokens and segment ids that a classifier expects."""

from itertools import groupby

from tokenizers import Encoding


class SegmentTemplate:
    """Takes its layout, such as `[CLS] A [SEP] B [SEP]`, from the encoding of a sample."""

    def __init__(self, sample: Encoding) -> None:
        # A part is a text's number or else None, its special tokens, and its segment id.
        self._parts: list[tuple[int | None, list[int], int]] = []
        tokens = zip(sample.sequence_ids, sample.type_ids, sample.ids, strict=True)
        for (text, segment), run in groupby(tokens, key=lambda token: token[:2]):
            special = [token for *_, token in run] if text is None else []
            self._parts.append((text, special, segment))
        self.special_tokens = sample.sequence_ids.count(None)

    def fill(self, *texts: list[int]) -> tuple[list[int], bytes]:
        """Returns the tokens, and the segment id of each."""
        tokens: list[int] = []
        segment_ids = b""
        for text, special, segment in self._parts:
            part = special if text is None else texts[text]
            tokens += part
            segment_ids += bytes([segment]) * len(part)
        return tokens, segment_ids


def truncate_pair(first: list[int], second: list[int], room: int) -> tuple[list[int], list[int]]:
    """Cuts the end of the longer text first, as transformers' `longest_first` does."""
    for_shorter = min(len(first), len(second), room // 2)
    if len(first) > len(second):
        return first[: room - for_shorter], second[:for_shorter]
    return first[:for_shorter], second[: room - for_shorter]
