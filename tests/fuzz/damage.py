"""Seeded ways to damage a file: blindly, or within its format so that the damage gets past the parser."""

import io
import json
import re
import zipfile
from contextlib import suppress

import onnx
from google.protobuf.descriptor import FieldDescriptor

INTEGERS = (0, 1, -1, 2, 3, -2, 7, 64, 1000, 2**20, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63))
FLOATS = (0.0, -1.0, 0.5, 1e30, float("inf"), float("nan"))
OP_TYPES = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})


def of_bytes(data, random):
    data, place = bytearray(data), random.randrange(len(data))
    match random.randrange(5):
        case 0:
            del data[place:]
        case 1:
            del data[place : place + random.randint(1, 16)]
        case 2:
            data[place:place] = data[random.randrange(len(data)) :][: random.randint(1, 32)]
        case 3:
            data[place] = random.choice((0, 1, 0x7F, 0x80, 0xFF))
        case _:
            data[place] ^= 1 << random.randrange(8)
    return bytes(data)


def of_text(data, random):
    """Another number, or another of the text's own words of the same kind."""
    text = data.decode()
    pattern = random.choice([r"(?<![\w%.])\d+", r"%\w+", r"stablehlo\.\w+", r"[fi](?:1|32|64)\b", r"@\w+", r".+\n"])
    words = list(re.finditer(pattern, text))
    word = random.choice(words)
    new = str(random.choice(INTEGERS)) if word[0].isdecimal() else random.choice(words)[0]
    if random.random() < 0.5:  # Types are written at each use, and only a change to all of them still parses.
        return re.sub(pattern, lambda each: new if each[0] == word[0] else each[0], text).encode()
    return (text[: word.start()] + new + text[word.end() :]).encode()


def of_onnx(data, random):
    model = onnx.ModelProto.FromString(data)
    places, waiting = [], [model]
    while waiting:
        message = waiting.pop()
        for field, value in message.ListFields():
            places.append((message, field, value))
            if field.type == FieldDescriptor.TYPE_MESSAGE:
                waiting += value if field.is_repeated else [value]
    names = [value for _, _, value in places if isinstance(value, str)]
    message, field, value = random.choice(places)

    def other(old):
        if isinstance(old, str):
            return random.choice(OP_TYPES if field.name == "op_type" else [*names, ""])
        if isinstance(old, bytes):
            return of_bytes(old or b"\0", random)
        return random.choice(FLOATS if isinstance(old, float) else INTEGERS)

    with suppress(ValueError):  # A number that the field cannot hold.
        if field.is_repeated:
            place, change = random.randrange(len(value)), random.randrange(4)
            if change == 0:
                value.append(value[place])
            elif change == 1 or field.type == FieldDescriptor.TYPE_MESSAGE:
                del value[place]
            else:
                value[place] = other(value[place])
        elif field.type == FieldDescriptor.TYPE_MESSAGE or random.random() < 0.15:
            message.ClearField(field.name)
        else:
            setattr(message, field.name, other(value))
    return model.SerializeToString()


def of_json(data, random):
    root = json.loads(data)
    places, waiting = [], [root]
    while waiting:
        parent = waiting.pop()
        for key in parent if isinstance(parent, dict) else range(len(parent)):
            places.append((parent, key))
            waiting += [parent[key]] if isinstance(parent[key], dict | list) else []
    parent, key = random.choice(places)
    alike = [each[at] for each, at in places if type(each[at]) is type(parent[key])]
    match random.randrange(6):
        case 0:
            del parent[key]
        case 1:
            parent[key] = random.choice([None, "", [], {}, True, 1.5])
        case 2 | 3 if isinstance(parent[key], int):
            parent[key] = random.choice(INTEGERS)
        case _:
            parent[key] = json.loads(json.dumps(random.choice(alike)))
    return json.dumps(root).encode()


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return file.getvalue()


def of_member(data, random):
    """One file of a zip, under a checksum that fits."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = random.choice([*members, *["graph.json"] * 8 * ("graph.json" in members)])
    if random.random() < 0.1:
        members[random.choice(["../up", "a/b.onnx", f"{name}/inner", "x" * 300])] = members.pop(name)
    else:
        damage = {"json": of_json, "onnx": of_onnx}.get(name.rpartition(".")[2], of_bytes)
        members[name] = damage(members[name], random)
    return zipped(members)
