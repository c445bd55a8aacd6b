# Without annotations, since Python 2 runs this too.
# mypy: ignore-errors
"""Makes Python trust Tollgate's CA, also where a library brings its own bundle of roots.

Python runs this as it starts, through PYTHONPATH. It changes no file, and imports neither `ssl` nor `certifi`
before the program does.
"""

import os
import sys

HERE = os.path.dirname(__file__)
CA = os.path.join(HERE, "ca.pem")
BUNDLE = os.path.join(HERE, "ca-bundle.pem")


def patch_ssl(ssl):
    load = ssl.SSLContext.load_verify_locations

    def with_ca(method):
        def wrapper(self, *args, **kwargs):
            method(self, *args, **kwargs)
            load(self, CA)

        return wrapper

    ssl.SSLContext.load_verify_locations = with_ca(load)
    ssl.SSLContext.set_default_verify_paths = with_ca(ssl.SSLContext.set_default_verify_paths)


def patch_certifi(certifi):
    """For libraries that pass the path on to libcurl or gRPC."""

    def contents():
        with open(BUNDLE) as bundle:
            return bundle.read()

    for module in certifi, getattr(certifi, "core", certifi):
        module.where, module.contents = lambda: BUNDLE, contents


PATCHES = {"ssl": patch_ssl, "certifi": patch_certifi}


def patch(name, module):
    # A project may have a module of its own with that name.
    if name in PATCHES and (hasattr(module, "SSLContext") or hasattr(module, "where")):
        PATCHES[name](module)


class TollgateFinder:
    """Patches a module once it has been imported."""

    def find_spec(self, name, path=None, target=None):
        if name not in PATCHES:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        execute = getattr(spec and spec.loader, "exec_module", None)

        def exec_module(module):
            execute(module)
            patch(module.__name__, module)

        if execute:
            spec.loader.exec_module = exec_module
        return spec


def run_the_hidden_sitecustomize():
    sys.path[:] = [entry for entry in sys.path if entry != HERE]
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


is_python_3 = hasattr(sys, "implementation")
if is_python_3 and not any(type(it).__name__ == "TollgateFinder" for it in sys.meta_path):
    sys.meta_path.insert(0, TollgateFinder())
    for name in PATCHES:
        patch(name, sys.modules.get(name))
if __name__ == "sitecustomize":
    run_the_hidden_sitecustomize()
