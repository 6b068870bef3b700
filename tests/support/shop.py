"""Shops made to order."""

import json
import re


def listing(asin, name, options=None, **fields):
    """A product as WebShop's files have it."""
    return {
        "asin": asin,
        "name": name,
        "full_description": "",
        "small_description": [""],
        "pricing": "$12.00",
        "product_category": "",
        "query": asin,
        "customization_options": {key: [{"value": v} for v in values] for key, values in (options or {}).items()},
        **fields,
    }


def write_shop(folder, listings, notes=None):
    """By default, every product is handmade and has an instruction that asks for that."""
    wish = {"attributes": ["handmade"], "instruction": "Find me a gift", "instruction_attributes": ["handmade"]}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "items_shuffle_1000.json").write_text(json.dumps(listings, indent=1))
    (folder / "items_ins_v2_1000.json").write_text(json.dumps(notes or {row["asin"]: wish for row in listings}))
    return folder


def shopper(goals, titles, actions_a_turn):
    """A chat policy that knows each instruction's goal and each product's title, and otherwise reads only the pages."""
    by_instruction = {goal["instruction"]: goal for goal in goals}

    def reply(body):
        page = body["messages"][-1]["content"]
        goal = by_instruction[re.search(r"Instruction: \[SEP\] (.*?) \[SEP\]", page)[1]]
        if "click[Buy Now]" in page.split("\nActions: ")[-1]:
            selected = re.search(r"Selected: (.*?) \[SEP\]|$", page)[0]
            left = [value for name, value in goal["options"].items() if f"{name}: {value}" not in selected]
            actions = [f"click[{label}]" for label in [*left, "buy now"]]
        elif f"click[{goal['asin']}]" in page:
            actions = [f"click[{goal['asin'].lower()}]"]
        else:
            actions = ["click[next >]" if "Total results" in page else f"search[{titles[goal['asin']]}]"]
        return f"<think>I know what I want.</think><answer>{' || '.join(actions[:actions_a_turn])}</answer>"

    return reply
