"""What users are promised: the public names, the example engines' use of only those, and the manual's links."""

import ast
import dataclasses
import re
from pathlib import Path

import clpool

ROOT = Path(__file__).resolve().parents[1]

POOL = "add can_issue clear_cache forward join max_outstanding networks outstanding pin remove statistics submit"
POOL += " submit_nowait swap wait_ready"
# A name that has been released stays for good. Add to this only what is documented, and remove nothing.
PUBLIC = {
    "Pool": POOL,
    "BlockingPool": f"{POOL} close",
    "BlockingClient": f"{POOL} close",
    "SharedModule": "client close cpu eval load_state_dict parameters to train training",
    "Ticket": "cancel cancelled done result result_nowait",
    "Result": "version",
    "Network": "description inputs metadata outputs reference sample_inputs save weights with_symmetries with_weights",
    "TensorSpec": "dtype shape size",
    "DeviceInfo": "compute_units device_version driver_version fp16 index memory name opencl_c_version pci_address"
    " platform type unused uuid vendor working",
    "Builder": "activation add apply attention batch_norm branch build cast clip concat constant conv dense gather"
    " input layer_norm lrn matmul mul output pad pool prelu reduce reshape residual rms_norm rotary shape slice softmax"
    " split transpose where",
}
FUNCTIONS = "connect devices freeze_support from_torch load open_pool start_server"
ERRORS = "DeadlineExceeded DeviceError Error NetworkError PoolClosed PoolFull RequestError"


def members(name):
    kind = getattr(clpool, name)
    found = dir(clpool.load("builtin:go3-0x2") if kind is clpool.Network else kind)
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    inherited = dir(dict) if issubclass(kind, dict) else []
    return {member for member in (*found, *fields) if not member.startswith("_") and member not in inherited}


def test_the_public_names_are_the_promised_ones():
    assert sorted(clpool.__all__) == sorted([*PUBLIC, *FUNCTIONS.split(), *ERRORS.split()])
    assert {name: members(name) for name in PUBLIC} == {name: set(text.split()) for name, text in PUBLIC.items()}


def test_the_engines_use_only_the_public_interface():
    for path in (ROOT / "scripts" / "engines").glob("*.py"):
        source = path.read_text()
        assert set(re.findall(r"\bclpool\.(\w+)", source)) <= {*clpool.__all__, "games"}, path
        assert not re.search(r"from clpool\b(?!\.games)|\b(pool|result|network)\._", source), path
        imported = {alias.name for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Import) for alias in n.names}
        assert ("chess" in imported) == (path.name in ("uci.py", "mate.py"))


def test_the_docs_link_to_files_and_headings_that_exist():
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], page.name
