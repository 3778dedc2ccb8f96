"""The Python API and the pytest fixture. Import them from `verify`.

The plugin's lazy imports are here because pytest reads every attribute of a plugin module, which would load them.
"""

lazy from verify.api.live import BootableBuild, Soul, SoulError, open_build
lazy from verify.base.errors import InputError
lazy from verify.contract import CONTRACT_FILENAME
lazy from verify.contract.load import load_contract

__all__ = ["CONTRACT_FILENAME", "BootableBuild", "InputError", "Soul", "SoulError", "load_contract", "open_build"]
