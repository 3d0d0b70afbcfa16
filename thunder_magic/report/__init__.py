"""One model of what happened to a jitted function, and its forms. Nothing here needs IPython."""

from thunder_magic.report.page import export

__all__ = ["export"]
