"""A reasoning parser whose markers are tokens of the test models.

This is a vLLM plugin, named in `plugin/`.
"""


def register():
    from vllm.reasoning import ReasoningParserManager

    ReasoningParserManager.register_lazy_module("test", __name__, "Parser")


def __getattr__(name):
    if name != "Parser":
        raise AttributeError(name)
    from vllm.reasoning.basic_parsers import BaseThinkingReasoningParser

    class Parser(BaseThinkingReasoningParser):
        start_token, end_token = "<issue_start>", "<issue_closed>"

    return Parser
