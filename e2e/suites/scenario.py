"""The base class for tests that are the steps of one story on one cluster."""


class Scenario:
    """Each test method is a step that shows one behaviour, and starts from where the previous step ended.

    Starting agents and pods is most of what a test costs, so the steps share them. They run in the order in
    which they are written, they share their fixtures, and what one stores on `self` is there for the next.
    After a step has failed, the rest are skipped. To run a step, select its whole class.

    Do not parametrize a scenario, since its runs would share their fixtures. Put the steps in a class whose
    name does not start with `Test`, and give each subclass of that its own class attributes.
    """

    def __setattr__(self, name, value):
        # pytest makes a new instance for each step. `staticmethod` keeps a stored function from being bound.
        setattr(type(self), name, staticmethod(value))
