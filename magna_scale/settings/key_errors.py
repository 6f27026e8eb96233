"""jsonargparse's complaints about a key, cut down to the key, its value and what it accepts."""

import re

HINT = "`magna-scale fit --help` lists the keys."
JARGON = ("Does not validate against any of", "Subtypes:", "Errors:", "Expected a <class 'NoneType'>")
KINDS = {
    "int": "a whole number, in digits alone",
    "float": "a number",
    "bool": "true or false",
    "str": "text",
    "list": "a list in square brackets",
    "collections.abc.Sequence": "a list in square brackets",
}


def in_plain_words(message: str) -> str:
    # Lightning's loggers say what to install, but deep in jsonargparse's list of all that it has tried.
    if package := re.search(r"pip install (?:-U )?['\"]?([\w-]+)", message):
        return f"The config names a class that needs another package; run `pip install {package[1]}`."
    if unknown := re.match(r"Group '(.+?)' does not accept option '(.+?)'", message):
        return f"There is no key {unknown[1]}.{unknown[2]}. {HINT}"
    if "Option 'num_parts' is not accepted" in message:
        return f"num_parts belongs to another sampler; add --data.sampler ClusterSampler. {HINT}"
    keys = re.findall(r'Parser key "(.+?)"', message)
    # A class's arguments have a parser of their own, whose complaint has been through here already.
    if keys and (inner := re.search(rf"^\s*(?:- )?(.*{re.escape(HINT)})", message, re.MULTILINE)):
        return f"In {keys[0]}: {inner[1]}"
    value = re.search(r"(?:Got|Given) value: (.*)", message)
    kinds = [KINDS[name] for name in re.findall(r"Expected a <class '(.+?)'>", message) if name in KINDS]
    if choices := re.findall(r"Expected a typing\.Literal\[(.+)\]", message):
        kinds.append("one of " + ", ".join(dict.fromkeys(", ".join(choices).replace("'", "").split(", "))))
    if keys and value and kinds:
        return f"{keys[-1]} is {value[1]}; set it to {' or '.join(dict.fromkeys(kinds))}. {HINT}"
    if keys and (name := re.search(r"Expected a dot import path string: (.*)", message)):
        return f"{keys[-1]} is {name[1]}, which names no class; give one with its module. {HINT}"
    if keys and (name := re.search(r"No module named '.+?'", message)):
        return f"In {keys[-1]}: {name[0]}. Check its spelling, or add the folder that holds it to PYTHONPATH. {HINT}"
    if keys and (name := re.search(r"module '(.+?)' has no attribute '(.+?)'", message)):
        if name[2] == "py":
            return f"{keys[-1]} is {name[1]}.py, a file; name a class in it, as module.Class. {HINT}"
        return f"In {keys[-1]}: {name[1]} has no class {name[2]}. Check its spelling. {HINT}"
    if keys and value and value[1].endswith(".py"):
        return f"{keys[-1]} is {value[1]}, a file; name a class in it, as module.Class. {HINT}"
    lines = [line.strip().removeprefix("- ").rstrip(".") for line in message.splitlines()]
    causes = [line for line in lines if line and not line.startswith(JARGON)]
    return f"{' '.join(causes[:3])}. {HINT}"
