"""Makes certificates with the `openssl` command."""

import subprocess
from pathlib import Path
from typing import NamedTuple


class Certificate(NamedTuple):
    file: Path
    key: Path


def write_certificate(folder, name, *extensions, signed_by=None):
    made = Certificate(folder / f"{name}.pem", folder / f"{name}.key")
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    command = ["openssl", *request.split(), "-subj", f"/CN={name}"]
    command += ["-out", made.file, "-keyout", made.key]
    if signed_by:
        command += ["-CA", signed_by.file, "-CAkey", signed_by.key]
        extensions = (*extensions, "basicConstraints=CA:FALSE")
    command += [word for extension in extensions for word in ("-addext", extension)]
    subprocess.run(command, check=True, capture_output=True)
    return made
