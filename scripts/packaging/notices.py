"""Prints the licences of all that is linked into the static binary: glibc, Rust's library and the crates."""

import html
import json
import re
import subprocess
from collections import defaultdict
from pathlib import Path

LICENCE_FILE = re.compile(r"(licen[sc]e|copying|copyright|notice|unlicense)(?!.*\.(rs|c|h|py)$)", re.I)

GLIBC = """\
The program is statically linked with the GNU C Library, which is under the LGPL 2.1 or later.
Its source is the package glibc {version} of {system}.
To link the program with another version of it, run scripts/dist in Tollgate's source.
"""


def output(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def section(title: str, text: str) -> None:
    print("=" * 100, title, "=" * 100, "", text.strip(), "", sep="\n")


def print_glibc() -> None:
    version = output("dpkg-query", "--show", "--showformat=${source:Version}\n", "libc6-dev").split()[0]
    system = output("sh", "-c", '. /etc/os-release && printf %s "$PRETTY_NAME"')
    texts = [
        Path("/usr/share", name).read_text() for name in ("doc/libc6/copyright", "common-licenses/LGPL-2.1")
    ]
    section("glibc", "\n".join([GLIBC.format(version=version, system=system), *texts]))


def print_rust() -> None:
    page = Path(output("rustc", "--print", "sysroot").strip(), "share/doc/rust/COPYRIGHT-library.html")
    text = html.unescape(re.sub(r"<[^>]*>", "", page.read_text()))
    section("The Rust standard library", re.sub(r"\n\s*\n", "\n\n", text))


def print_crates() -> None:
    tree = output("cargo", "tree", "--locked", "--edges=normal,no-proc-macro", "--prefix=none")
    linked = {" ".join(line.split()[:2]) for line in tree.splitlines()}
    host = output("rustc", "--print", "host-tuple").strip()
    metadata = json.loads(
        output("cargo", "metadata", "--locked", "--format-version=1", "--filter-platform", host)
    )

    crates_by_text: dict[str, list[str]] = defaultdict(list)
    for crate in metadata["packages"]:
        name = f"{crate['name']} v{crate['version']}"
        if name not in linked or crate["source"] is None:
            continue
        # At any depth, for the C libraries that some crates bundle.
        files = sorted(Path(crate["manifest_path"]).parent.rglob("*"))
        texts = {
            it.read_text(errors="replace") for it in files if LICENCE_FILE.match(it.name) and it.is_file()
        }
        stated = f"Under {crate['license']}, by the authors of {crate['repository'] or crate['name']}."
        for text in sorted(texts) or [stated]:
            crates_by_text[text.strip()].append(name)
    for text, crates in crates_by_text.items():
        section("\n".join(crates), text)


if __name__ == "__main__":
    print_glibc()
    print_rust()
    print_crates()
