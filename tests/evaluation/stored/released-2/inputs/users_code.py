import dlmfast


class Sure(dlmfast.Policy):
    def __init__(self, threshold=0.9):
        self.threshold = threshold

    def select(self, scores, state):
        return dlmfast.Decision(scores.confidence > self.threshold)


class Holder:
    """Holds every public name, as a policy in a script holds those that it uses."""

    def __init__(self):
        self.types = [dlmfast.Constraint, dlmfast.Decision, dlmfast.Engine, dlmfast.LLM, dlmfast.Policy]
        self.types += [dlmfast.Result, dlmfast.RowState, dlmfast.Scores, dlmfast.Step, dlmfast.TransducedLM]
        self.functions = [dlmfast.convert, dlmfast.decode, dlmfast.generate, dlmfast.infill, dlmfast.load]
        self.functions += [dlmfast.score, dlmfast.unmask, dlmfast.evaluation.evaluate]
        self.modules = [dlmfast, dlmfast.compat, dlmfast.evaluation]

    def select(self, scores, state):
        return scores.confidence > 0.8


def judge(text, gold):
    return len(text) > len(gold)
