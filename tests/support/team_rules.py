"""Random conditions for a team's Rego, mostly well typed, and paths that tell them apart."""

from partseal.model.formula import parse
from partseal.model.label import Label, PartPath, Transform
from partseal.model.principal import Principal

WORDS = ["care", "research", "é", "a\nb", 'q"n', "b\\n", "", "医生😀", "a\u00a0b", "resize", "\0", "a/b", "a\tb", "B"]
ATTRIBUTES = ["org:a", "org:b", "role:é", 'role:q"n', "role:b\\n", "clearance:high", "region:us"]

PRELUDE = """
limits := {"few": 2, "many": 10}
names := {
	"care", # a comment
	"\\u00e9"
}
listed := ["care", "resize"]
default cleared := false
cleared if "clearance:high" in input.sender.attributes
urgent if input.urgency == "high"
urgent if { input.forwarded; input.echo }
job := input.transform.operation
level := 10 if {
	input.label.confidentiality == "high"
} else := 9 if input.echo
else := 0
roles contains trim_prefix(each, "role:") if {
	some each in input.recipient.attributes
	startswith(each, "role:")
}
has(who, attribute) if attribute in who.attributes
has(_, attribute) if attribute == "care"
twice(n) := n * 2
bound(key) := limits[key]
among(items, wanted) if {
	some each in items
	each == wanted
}
"""
FORMS = {
    "s": r"""input.purpose ~ input.purpose ~ input.urgency ~ input.label.confidentiality ~ input.transform.operation ~
        job ~ "care" ~ "resize" ~ "high" ~ "n" ~ "" ~ "é" ~ "\u00e9" ~ "a\nb" ~ "\n" ~ "q\"n" ~ `b\n` ~ "\\" ~ "a\/b" ~
        "org:a" ~ "role:" ~ "\ud83d\ude00" ~ "face" ~ "few" ~ "a\u00a0b" ~ input["purpose"] ~ null | <a>[<n>] ~ <a>[_] ~
        trim_prefix(<s>, <s>) ~ trim_suffix(<s>, <s>) ~ concat(<s>, <a>) ~ concat(",", <t>) ~ <t>[<s>] ~ <t>[_] ~
        split(<s>, ":")[0] ~ object.get(input, "purpose", <s>) ~ object.get({"care": <s>}, <s>, "n") ~ lower(<s>)""",
    "n": """0 ~ 1 ~ 2 ~ 10 ~ -1 ~ level ~ limits.few ~ count(input.nodes) ~ count(input.label.regions) ~ 999999999 |
        count(<s>) ~ count(<a>) ~ count(<t>) ~ <n> + <n> ~ <n> - <n> ~ <n> * <n> ~ (<n> - <n>) ~ <n>-1 ~ <n> -2 ~
        sum([<n>, <n>]) ~ sum({<n>, <n>}) ~ twice(<n>) ~ limits[<s>] ~ bound(<s>) ~ object.get(limits, <s>, <n>) ~
        abs(<n>) ~ <n> +\n<n>""".replace("\\n", "\n"),
    "a": """input.sender.attributes ~ input.recipient.attributes ~ input.label.purposes ~ input.label.compliance ~
        input.transform.produces ~ listed ~ [] | <p>.attributes ~ [<s>] ~ [<s>, <s>,] ~ split(<s>, "n") ~
        split(<s>, "\\n") ~ array.concat(<a>, <a>) ~ array.reverse(<a>) ~ array.slice(<a>, <n>, <n>)""",
    "t": """names ~ roles ~ set() ~ {"resize"} ~ object.keys(input.label.regions) | {<s>} ~ {<s>, <s>} ~ <t> & <t> ~
        <t> - <t> ~ union({<t>, <t>}) ~ intersection({<t>, <t>}) ~ (<t> & <t>) ~ object.keys(limits)""",
    "p": "input.sender ~ input.recipient ~ input.nodes[0] ~ input.nodes[_] | input.nodes[<n>]",
    "b": """input.echo ~ input.forwarded ~ cleared ~ urgent ~ input.label.regions.face ~ input.label.sealed ~ true ~
        input.purpose ~ input.transform ~ input.transform.operation ~ input.nodes[1].known |
        <p>.known ~ <s> == <s> ~ <s> != <s> ~ <s> in <a> ~ <s> in <t> ~ <s> < <s> ~ <n> == <n> ~ <n> < <n> ~
        <n> >= <n> ~ <n> > <n> ~ <n> <= <n> ~ <n> != <n> ~ <n> in {<n>, 2} ~ <a> == <a> ~ <a> != <a> ~ <t> == <t> ~
        <t> != <t> ~ startswith(<s>, <s>) ~ endswith(<s>, <s>) ~ contains(<s>, <s>) ~ has(<p>, <s>) ~ among(<a>, <s>) ~
        among(<t>, <s>) ~ (<b>) == (<b>) ~ (<b>) != false ~ (<b>) ~ is_string(<s>) ~ is_null(<s>) ~ is_array(<a>) ~
        is_set(<t>) ~ is_number(<n>) ~ is_boolean(<b>) ~ is_object(<p>) ~ <t>[<s>] ~ input.label.regions[<s>]""",
}
GUARDS = [
    "input.transform != null",
    "is_object(input.transform)",
    "is_string(input.purpose)",
    "not is_null(input.purpose)",
    "not input.urgency == null",
    "input.label.purposes != null",
]
MAY_FAIL = ['startswith(input.purpose, "c")', 'not contains(input.purpose, "n")', "count(input.urgency) < 9"]


def term(random, kind, depth, variables):
    leaves, branches = ([form.strip() for form in forms.split("~")] for forms in FORMS[kind].split("|"))
    if variables.get(kind) and random.random() < 0.4:
        return random.choice(variables[kind])
    form = random.choice(branches if depth and random.random() < (0.9 if kind == "b" else 0.5) else leaves)
    for inner in FORMS:
        while f"<{inner}>" in form:
            wrong = random.choice(list(FORMS)) if random.random() < 0.02 else inner
            form = form.replace(f"<{inner}>", term(random, wrong, depth - 1, variables), 1)
    return form


def condition(random):
    statements, variables = [each for each in GUARDS if random.random() < 0.12], {}
    for name in ("x", "y")[: random.choice([0, 0, 1, 2])]:
        kind, form = random.choice(
            [
                *((kind, f"{name} := {term(random, kind, 1, variables)}") for kind in "snatb"),
                *(("s", f"some {name} in {term(random, kind, 1, variables)}") for kind in "at"),
                ("n", f"some {name}, _ in {term(random, 'a', 1, variables)}"),
                ("s", f"some {name}, _ in {random.choice(['input.label.regions', 'limits', 'names'])}"),
                ("p", f"some {name} in input.nodes"),
            ]
        )
        statements.append(form)
        variables.setdefault(kind, []).append(name)
    for _ in range(random.choice([1, 1, 1, 2])):
        statements.append(random.choice(["", "", "not "]) + term(random, "b", random.choice([1, 2, 2, 3]), variables))
    if random.random() < 0.2:
        statements.append(random.choice(MAY_FAIL))
    return random.choice(["\n\t", "; ", " # why\n\n\t"]).join(statements)


def rule(random, number):
    """Return a denial with a random condition, in the rule itself or behind a rule or a function of its own."""
    body, deny = f"{{\n\t{condition(random)}\n}}", f'deny contains "r{number}" if'
    return random.choice(
        [
            *[f"{deny} {body}"] * 4,
            f"own{number} if {body}\n{deny} not own{number}",
            f"own{number}(_) if {body}\n{deny} own{number}(1)",
            f"own{number} := 1 if {body} else := 2\n{deny} own{number} == 2",
            f"own{number} contains {term(random, 's', 1, {})} if {body}\n{deny} count(own{number}) > 0",
        ]
    )


def question(random):
    def some(values):
        return tuple(sorted(random.sample(values, random.randrange(4))))

    def principal():
        return Principal("p", frozenset(some(ATTRIBUTES)), known=random.random() < 0.8)

    def flag():
        return random.random() < 0.5

    label = Label(
        confidentiality=random.choice(["low", "high"]),
        compliance=("hipaa",) * flag(),
        purposes=some(WORDS) if flag() else None,
        regions=(("face", parse("org:a")),) * flag(),
        sealed=flag(),
    )
    job = Transform(random.choice(["resize", *WORDS[:5]]), some(WORDS)) if flag() else None
    nodes, purpose = tuple(principal() for _ in range(random.randrange(3))), random.choice([*WORDS, *[None] * 4])
    urgency = random.choice([None, "high", "care"])
    return label, PartPath(principal(), nodes, principal(), purpose, flag(), flag(), job, urgency)
