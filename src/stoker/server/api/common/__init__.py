"""What the dialects share: the fields of a generating request, tools, and parts of replies."""

from typing import Any

Json = dict[str, Any]
