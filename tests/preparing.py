from jaxattn.fitting.data import preparation


def prepare(table, **options):
    """Read and check as `jaxattn.fit` does, and return the first model's study."""
    return preparation.studies(table, options)[0]
