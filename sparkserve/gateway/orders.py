"""The routes of the gateway's orders, and the functions that send them."""

from sparkserve.runtime.orders import (
    LOAD,
    RESTART,
    STATUS,
    STOP_GENTLY,
    UNLOAD,
    explain_refused_key,
    list_models,
    send_order,
)

__all__ = ["LOAD", "RESTART", "STATUS", "STOP_GENTLY", "UNLOAD", "explain_refused_key", "list_models", "send_order"]
