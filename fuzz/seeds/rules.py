from collections.abc import Iterator
from pathlib import Path

FILES = [
    "v2 -> a/b\n",
    "# weights\r\nsubtree model\r\nonly h.* step\r\nskip: step\r\nh.?.* => layers.?.*\r\n",
    "*/h.[0-3].kernel = */layers.\\2.weight transpose cast bfloat16\n* cast\n",
    '"a[1]/é" \u2192 "x" permute 1, 0, 2  # quoted\n',
    "re:model/h\\.(?<n>\\d+)\\.(?=k)(.*) -> model/layers.\\g<n>.weight\n",
]


def seeds(scratch: Path) -> Iterator[bytes]:
    for text in FILES:
        yield from (text.encode(codec) for codec in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be"))
