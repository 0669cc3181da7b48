"""Holds texts on which two tokenizers are likely to differ, if they differ at all."""

# Tokenizers of one vocabulary differ most in how they split case, digits, spaces and scripts.
SAMPLES = (
    "The quick brown fox doesn't jump; IT'S McDonald's, they've said... (\"or 'not'\")?!",
    "Pi is 3.14159265358979, 1,000,000 > 1e-5, 0x1F, 2024-12-31T23:59:59Z, ½ ² ٣٤٥ ४२",
    "def parseHTTPResponse(self, *args):\n\tif x_1 != {}:  # no\r\n        return a//b\n\n\n",
    '{"name": "get_weather", "arguments": {"city": "São Paulo", "days": [1, 2]}}',
    'See <a href="/a/b?c=d&e=%20">this</a>,  two spaces,   three \n \t and a last one ',
    "Größe, naïve cafe\u0301, İstanbul, Tiếng Việt, ǅ ﬁ, Привет, Ελληνικά",
    "你好\uff0c世界。GPU显存不足abc中文 日本語のテキスト、カタカナ 한국어 문장",
    "مرحبا بالعالم שלום עולם नमस्ते दुनिया สวัสดีชาวโลก",
    "Emoji 🦜👩\u200d👩\u200d👧🇳🇴, rare 鱻𠀀, spaces\u00a0\u2003\u3000and controls\x00\x1b\x7f",
)
