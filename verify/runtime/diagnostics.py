"""The runtime's diagnostic log."""

SWITCH, TRACED_NODE = "EG_DIAG", "EG_DIAG_ID"
FORGET_WORD = "FORGET"
