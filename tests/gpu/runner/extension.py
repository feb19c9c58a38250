"""Saves the built extension, so that a later run on a fresh machine need not compile it."""

import hashlib
import runpy
import zipfile

FILE = "extension.zip"


class Extension:
    def __init__(self, root):
        # Not imported, since importing the package would import torch.
        target = runpy.run_path(str(root / "multiworld/_build/target.py"))
        if (torch := target["find_package"]("torch")) is None:
            raise SystemExit("this Python has no torch: choose another with PYTHON=")
        self.path = root / "multiworld/_native" / target["extension_path"](torch)

        # The extension's path names the versions of torch and Python.
        digest = hashlib.sha256(bytes(self.path.relative_to(root)))
        sources = [*root.glob("csrc/**/*.*"), *root.glob("third_party/*.cmake")]
        for source in sorted([*sources, root / "CMakeLists.txt", root / "setup.py"]):
            digest.update(bytes(source.relative_to(root)) + source.read_bytes())
        self._key = digest.hexdigest()

    def save(self, folder):
        with zipfile.ZipFile(folder / FILE, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.write(self.path, self._key)

    def restore(self, folder):
        """Returns whether `folder` held a build of these sources for this torch and Python."""
        try:
            with zipfile.ZipFile(folder / FILE) as archive:
                binary = archive.read(self._key)
        except (FileNotFoundError, KeyError, zipfile.BadZipFile):
            return False
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.unlink(missing_ok=True)  # Another process may have the old file mapped.
        self.path.write_bytes(binary)
        return True
