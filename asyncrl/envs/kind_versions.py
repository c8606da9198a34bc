"""The version of each built-in kind, which stands for its code wherever two copies of an environment are compared.

Raise a kind's version when a change alters its prompts or its rewards. A resumed run then sets best/ aside, because
earlier evaluations are no longer comparable, and a worker with the other version is refused. Any other edit leaves
the version as it is.
"""

VERSIONS = {
    "agent": 1,
    "arithmetic": 1,
    "calculator": 1,
    "code": 2,
    "cookbook": 1,
    "debate": 1,
    "debug": 2,
    "guess": 1,
    "harbor": 1,
    "judged": 1,
    "largest": 1,
    "match": 2,
    "math": 2,
    "pairwise": 1,
    "prompts": 1,
    "reasoning_gym": 1,
    "shapes": 1,
    "taboo": 1,
    "textarena": 1,
    "tictactoe": 1,
    "trl": 1,
    "verl": 1,
}

# The first release identified a built-in kind by a hash of its source, and run folders hold checksums made from those
# hashes. So version 1 keeps them as its fingerprints. Never edit this table.
_FIRST_RELEASE = {
    "arithmetic": "11bd59cae1c7db8256c72887cbd22735df89f70c5b0c23ffc4568183ecfb2d1c",
    "calculator": "4867cddf16c35e7cca0f87c66422501257977421b03aa59b9b08953f7058b80d",
    "code": "56dc8130a0fd35873edf580ba3ad0e377bdb4f712c0ca32d83fbc2c69a9fafac",
    "cookbook": "c23e85a676711cee65c8b134807477327eccb026dc7ab59441cf3b007bda7080",
    "debate": "0f90b60d46df19b560e9a8284305a529db10ee187d21aebf7152ab96ac8ec350",
    "debug": "70c167586c3408ec049bc1b7ee98a5ac30f21f5096db3d8497c0346a0e846067",
    "guess": "e40cd868b20d862a5bffe7af0da4f987ea329872d150a845202b14bd1e0e1c2a",
    "judged": "0870a25d61c2bead35564b1c423a15137fd997024a99ae45cc5aff8d8b015c6a",
    "match": "f7d031327ea56f95ecc8166c56dd802749590a326ed153bc8dd1a102615d2b8e",
    "math": "0ca1216ac1f0902c9e0197ffb82435ae8dc9960857b3f11b48b62406fbf77b20",
    "pairwise": "d51e1d7f4b2c0c00b74841423bb3b9ba7592efe381b1896e2c078d755a19f618",
    "shapes": "205d46cc729f5f1515e97d7466231933fdb2b79182659199467bbf4a5e2740a3",
    "taboo": "25f3808bcd36f1ea8dbccca0fc4203765a64445aec061e66074e6388d3e8acad",
    "textarena": "ed2e013b6e099758e89d19f13574af5898e9047e695f545fe2e1be01f4fc76f0",
    "tictactoe": "648f0decb517a2665df22797f2c044555615a584b72854667564fdc8b17ad808",
}


def builtin_fingerprint(kind: str) -> str:
    """Returns the text that identifies this version of a built-in kind."""
    return _FIRST_RELEASE[kind] if is_as_in_first_release(kind) else f"{kind}@{VERSIONS[kind]}"


def is_as_in_first_release(kind: str) -> bool:
    return VERSIONS[kind] == 1 and kind in _FIRST_RELEASE
