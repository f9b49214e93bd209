class Sure:
    def __init__(self, threshold=0.9):
        self.threshold, self.unused = threshold, [1, 2]

    def select(self, scores, state):
        return scores.confidence > self.threshold
