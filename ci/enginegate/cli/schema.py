"""`enginegate schema`"""

from argparse import Namespace

from enginegate.errors import ExitCode, InputError
from enginegate.tools.init.schemas import schema_files


def main(arguments: Namespace) -> ExitCode:
    for name, text in schema_files().items():
        try:
            (path := arguments.folder / name).write_text(text, encoding="utf-8")
        except OSError as error:
            raise InputError(f"cannot write {path} ({error.strerror}). Name the folder of models.yaml.") from None
        print(path)
    return ExitCode.PASSED
