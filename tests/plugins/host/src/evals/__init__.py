from pathlib import Path

EVALUATOR_REGISTRY = {}


class Stamp:
    def evaluate(self, model, output_dir, tokenizer, template_args):
        Path(output_dir, "stamp").write_text(template_args)
        return {"stamped": 1.0}


def get_evaluators():
    return {"stamp": Stamp()}
