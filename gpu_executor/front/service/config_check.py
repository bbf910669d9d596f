"""Holds config.json to transformers' own validators.

The front does that, since it has transformers loaded. It would cost the engine and each rank seconds to import.
"""

from loradock.errors import FailedPrecondition
from loradock.model.families import describe
from loradock.model_files import ModelFiles


def check_config(files: ModelFiles) -> None:
    from transformers import AutoConfig  # late, so that the front can hide torch from it

    written = files.config()
    describe(written)  # its refusals say more, such as which families are served
    written.pop("quantization_config", None)
    try:
        AutoConfig.for_model(**written)
    except Exception as error:  # transformers' validators raise classes of their own
        raise FailedPrecondition(f"config.json: {' '.join(str(error).split())}") from error
