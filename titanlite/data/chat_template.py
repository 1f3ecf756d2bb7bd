"""Reads a Hugging Face folder's chat template, from wherever transformers would take it."""

from pathlib import Path

from titanlite.config.load import read_json, read_text

TEMPLATE_FILE = "chat_template.jinja"
ChatTemplate = str | list[dict[str, str]]
"""One template, or several with their names, as tokenizer_config.json spells them."""


def read_chat_template(folder: Path) -> ChatTemplate | None:
    files = {file.stem: file for file in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / TEMPLATE_FILE).exists():
        files = {"default": folder / TEMPLATE_FILE} | files
    if list(files) == ["default"]:
        return read_text(files["default"])
    if files:
        return [{"name": name, "template": read_text(file)} for name, file in files.items()]
    settings = folder / "tokenizer_config.json"
    return read_json(settings).get("chat_template") if settings.exists() else None
