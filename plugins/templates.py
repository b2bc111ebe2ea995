"""The harness's `template_args` as our `Template`, and back."""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from geounlearn.prompts import Template


def template_from_args(tokenizer: PreTrainedTokenizerBase, args: Mapping[str, Any]) -> Template:
    if args["apply_chat_template"]:
        date = args.get("date_string") or Template.date_string
        return Template(tokenizer, chat=True, system_prompt=args.get("system_prompt") or "", date_string=date)
    return Template(
        tokenizer,
        system_prompt=args.get("system_prompt_with_special_tokens") or "",
        before_question=args["user_start_tag"],
        before_answer=args["user_end_tag"] + args["asst_start_tag"],
        after_answer=args["asst_end_tag"],
    )


def args_from_template(template: Template) -> dict[str, Any]:
    return {
        "apply_chat_template": template.chat,
        "system_prompt" if template.chat else "system_prompt_with_special_tokens": template.system_prompt,
        "date_string": template.date_string,
        "user_start_tag": template.before_question,
        "user_end_tag": "",
        "asst_start_tag": template.before_answer,
        "asst_end_tag": template.after_answer,
    }
