"""The template of a vocabulary that is built here: ChatML, with places for tools and reasoning."""

CHATML = """\
{%- if tools %}
    {{- "<|im_start|>tools\\n" + tools | map("tojson") | join("\\n") + "<|im_end|>\\n" }}
{%- endif %}
{%- for message in messages %}
    {{- "<|im_start|>" + message.role + "\\n" }}
    {%- if message.reasoning_content %}
        {{- "<think>\\n" + message.reasoning_content + "\\n</think>\\n" }}
    {%- endif %}
    {{- message.content or "" }}
    {%- for call in message.tool_calls or [] %}
        {{- "\\n" if message.content or not loop.first }}
        {{- "<tool_call>" + {"name": call.function.name, "arguments": call.function.arguments} | tojson }}
        {{- "</tool_call>" }}
    {%- endfor %}
    {{- "<|im_end|>\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- "<|im_start|>assistant\\n" }}
{%- endif %}
"""
