"""The compiled extension. The C compiler checks its declarations against the system headers."""

from typing import Any

ffi: Any
lib: Any
