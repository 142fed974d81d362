"""Versions and driver parameters, from the lines that the kernel prints as it boots."""

MAX_PARAMETERS = 256

# The names under which a `HostSettings` record holds the same facts.
_SETTINGS = {
    "kernel": "version.kernel",
    "package": "amdgpu.version",
    "drm": "version.drm",
    "smu": "firmware.SMU",
    "mes": "firmware.MES",
}
_MODULES = ("amdgpu.", "ttm.", "amdttm.")


class BootFacts:
    """`settings` has what the boot lines said, named as in a `HostSettings` record."""

    def __init__(self) -> None:
        self.settings: dict[str, str] = {}

    def add(self, fields: dict[str, str]) -> None:
        """Take in the groups of one boot line."""
        for field, name in _SETTINGS.items():
            if field in fields:
                self.settings[name] = fields[field]
        for word in fields.get("command_line", "").split():
            name, _, value = word.partition("=")
            if name.startswith(_MODULES) and len(self.settings) < MAX_PARAMETERS:
                self.settings[f"changed.{name}"] = value or "1"
