"""Request fields that would change an answer elsewhere. They are refused, never dropped."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

from tokenjet.core.errors import RequestError
from tokenjet.server.limits import UNKNOWN_FIELDS, check_limit

_LEAVE_OUT = "Leave it out."
# The fields of OpenAI's other APIs, vLLM, SGLang, llama.cpp, TGI, Ollama and OpenRouter, by remedy.
_BY_REMEDY = {
    "Sample with n.": "use_beam_search num_beams num_return_sequences",
    "Use bad_words, or a logit_bias of -100.": "bad_words_ids",
    "Send it to /v1/chat/completions or /v1/completions.": "bad_words allowed_token_ids priority",
    "Use structured_outputs.": "json_schema regex ebnf grammar format text",
    "Use tools, or a grammar.": "structural_tag",
    "Set additionalProperties in the schema.": "disable_additional_properties",
    "Write the model's fill-in-the-middle tokens in the prompt.": "suffix",
    "Send text or token ids.": "prompt_embeds input_embeds images image_data multi_modal_data",
    "Start the server with --chat-template.": "chat_template",
    "Use tools.": "functions web_search_options container",
    "Shorten the conversation in the client.": "context_management compaction",
    "Check the text in the client.": "moderation",
    "Use tool_choice.": "function_call",
    "This server writes only text.": "modalities audio",
    "Use max_tokens.": "max_new_tokens max_output_tokens max_completion_tokens max_length "
    "n_predict num_predict",
    "Use min_tokens.": "min_new_tokens min_length",
    "Use stop.": "stop_sequences stop_regex",
    "Use include_stop_str_in_output.": "no_stop_trim",
    "Use repetition_penalty.": "repeat_penalty repeat_last_n no_repeat_ngram_size dry_multiplier",
    "Use seed.": "random_seed",
    "Use temperature, top_p, top_k or min_p.": "do_sample typical_p typical top_a tfs_z mirostat "
    "mirostat_mode xtc_probability dynatemp_range top_n_sigma samplers",
    "Use reasoning_effort or chat_template_kwargs.": "reasoning thinking think enable_thinking "
    "thinking_budget thinking_token_budget",
    "Put it in a system message.": "system instructions verbosity",
    "Send the whole conversation in messages.": "previous_response_id conversation input",
    "Put the settings at the top level of the body.": "extra_body sampling_params options "
    "parameters generation_config",
    "Use /v1/chat/completions.": "messages tools tool_choice documents chat_template_kwargs "
    "reasoning_effort top_logprobs continue_final_message",
    "Use /v1/completions.": "prompt echo add_special_tokens",
    _LEAVE_OUT: "length_penalty logits_processors custom_logit_processor custom_params vllm_xargs "
    "guided_whitespace_pattern whitespace_pattern disable_any_whitespace kv_transfer_params "
    "ec_transfer_params truncation_side repetition_detection logprob_token_ids watermarking "
    "return_prompt_text lora lora_path lora_request",
}
_REMEDIES = {name: remedy for remedy, names in _BY_REMEDY.items() for name in names.split()}
# The value that asks for nothing, where that is not zero, false or empty.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("length_penalty", "repeat_penalty", "typical_p", "typical", "tfs_z"), (1,)),
    **dict.fromkeys(("num_beams", "num_return_sequences", "do_sample"), (1,)),
    **dict.fromkeys(("enable_thinking", "think", "thinking_budget", "thinking_token_budget"), ()),
    **dict.fromkeys(("allowed_token_ids", "random_seed", "web_search_options"), ()),
    "function_call": ("none",),
    "tool_choice": ("none",),
    "modalities": ([], ["text"]),
    "truncation_side": ("left",),
    "verbosity": ("medium",),
}


def refuse_unsupported(given: Mapping[str, Any], known: Collection[str], path: str = "") -> None:
    """Passes what `known` names, what asks for nothing, and notes such as `user` or `metadata`."""
    unknown = [name for name, value in given.items() if name not in known and value is not None]
    check_limit(path.rstrip(".") or "body", len(unknown), UNKNOWN_FIELDS, "unknown fields")
    for name in unknown:
        param = path + name[:80]
        if name in _REMEDIES:
            if given[name] not in _NEUTRAL.get(name, (0, "", [], {})):
                raise RequestError(f"{param} is not supported. {_REMEDIES[name]}", param)
        elif meant := _misspelled(name[:80], known):
            raise RequestError(f"{param} is not a field. Did you mean {path}{meant}?", param)


def _misspelled(name: str, known: Collection[str]) -> str | None:
    spellings = {field.replace("_", ""): field for field in known if field != "model"}
    close = get_close_matches(name.lower().replace("_", ""), spellings, n=1, cutoff=0.88)
    return spellings[close[0]] if close else None
