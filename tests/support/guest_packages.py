"""Downloads and extracts Debian packages. Nothing is installed, so root is not required."""

import os
import re
import subprocess

from tests.support.processes import get_output

SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
DEBIAN_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
DEFAULT_DEBIAN_MIRROR = "http://deb.debian.org/debian"


def run_tool(*argv, **options):
    environment = os.environ | {"PATH": SEARCH_PATH, "LC_ALL": "C"}
    return get_output(
        subprocess.run(argv, env=environment, capture_output=True, text=True, **options)
    )


class PackageIndex:
    """An apt package index. Without `apt_settings`, it is the system's."""

    def __init__(self, apt_settings=()):
        settings = {"APT::Sandbox::User": "root", **dict(apt_settings)}
        self._options = [f"--option={name}={value}" for name, value in settings.items()]

    def update_lists(self):
        run_tool("apt-get", "-qq", *self._options, "--error-on=any", "update")

    def find_dependencies(self, package, name_pattern):
        """Returns `package` and, recursively, its dependencies that match `name_pattern`."""
        listing = run_tool("apt-cache", *self._options, "depends", package)
        names = re.findall(rf"Depends: ({name_pattern})$", listing, re.MULTILINE)
        return {package}.union(*(self.find_dependencies(name, name_pattern) for name in names))

    def extract_packages(self, packages, package_root):
        run_tool("apt-get", "-qq", *self._options, "download", *packages, cwd=package_root)
        for archive in package_root.glob("*.deb"):
            run_tool("dpkg", "-x", archive, package_root)
            archive.unlink()


def find_debian_mirror():
    """Returns the URI of the system's Debian mirror, or the default on another distribution."""
    uris = run_tool("apt-get", "indextargets", "--format=$(REPO_URI)", "Label: Debian").split()
    return uris[0] if uris else DEFAULT_DEBIAN_MIRROR


def fetch_debian_index(suite, state_directory):
    """Returns the index of a Debian `suite`, with apt's sources and lists in `state_directory`.

    apt verifies the index against DEBIAN_KEYRING, and each download against the index.
    """
    (state_directory / "lists/partial").mkdir(parents=True)
    options = f"arch=amd64 target=Packages signed-by={DEBIAN_KEYRING}"
    source = f"deb [{options}] {find_debian_mirror()} {suite} main\n"
    (state_directory / "sources.list").write_text(source)
    index = PackageIndex(
        {
            "Dir::Etc::SourceList": state_directory / "sources.list",
            "Dir::Etc::SourceParts": os.devnull,
            "Dir::State::Lists": state_directory / "lists",
            "Dir::State::status": os.devnull,
            "Dir::Cache": state_directory,
        }
    )
    index.update_lists()
    return index
