import zipfile

import pytest


@pytest.fixture(scope="session")
def make_wheel():
    def make(folder, name, version="1.0", *, tag="py3-none-any", metadata=(), files=None):
        info = f"{name}-{version}.dist-info"
        head = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        contents = {
            **(files or {f"{name}.py": ""}),
            f"{info}/METADATA": "\n".join([*head, *metadata]) + "\n",
            f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
            f"{info}/RECORD": "",
        }
        folder.mkdir(exist_ok=True)
        path = folder / f"{name}-{version}-{tag}.whl"
        with zipfile.ZipFile(path, "w") as wheel:
            for member, text in contents.items():
                wheel.writestr(member, text)
        return path

    return make
