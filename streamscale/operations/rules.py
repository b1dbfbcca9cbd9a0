"""Operations come from users' steps and from saved files, so each holds itself to its rules."""


class BrokenRuleError(ValueError):
    """Its text names what was needed."""


def check(condition: object, rule: str) -> None:
    if not condition:
        raise BrokenRuleError(f"an operation needs {rule}")
