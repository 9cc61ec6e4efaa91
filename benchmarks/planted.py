"""Secrets and personal data for the masking benchmark to plant, each in text like that of a small team.

The cases and their labels are model-written and model-labelled, by a model that had not seen the masking
rules. Every value is random, is made at run time and opens nothing. Host names are under example.org or
.test; IP addresses and phone numbers are drawn from ordinary public ranges and are only ever text.
"""

import base64
import ipaddress
import json
import random
import re
import string
import textwrap
from collections.abc import Iterator

# In a shape, <x12> stands for 12 random characters of alphabet x. In a text, {} is where the value goes.
_ALNUM = string.ascii_letters + string.digits
_ALPHABETS = {
    "a": _ALNUM, "b": _ALNUM + "+/", "u": _ALNUM + "-_", "h": "0123456789abcdef", "s": "!#%*@^",
    "d": string.digits, "n": "23456789", "l": string.ascii_lowercase, "L": string.ascii_uppercase,
    "B": string.ascii_uppercase + "234567",
}  # fmt: skip

# fmt: off
_KEYS = [  # label, bytes in the body, line width
    ("RSA PRIVATE KEY", 1190, 64), ("PRIVATE KEY", 1217, 64), ("OPENSSH PRIVATE KEY", 290, 70),
    ("EC PRIVATE KEY", 121, 64), ("ENCRYPTED PRIVATE KEY", 1314, 64), ("PGP PRIVATE KEY BLOCK", 900, 64),
]
_KEY_TEXTS = [  # layout, text
    ("plain", "{}\n"), ("plain", "$ cat ~/.ssh/id_deploy\n{}\n$ exit"),
    ("plain", "Save this as `staging.pem`:\n\n```\n{}\n```"), ("plain", 'SIGNING_KEY = """{}"""'),
    ("plain", "cat > /etc/ssl/private/app.key <<'EOF'\n{}\nEOF"), ("plain", "const testKey = `{}`"),
    ("plain", "<privateKey>{}</privateKey>"), ("indented", "stringData:\n  tls.key: |\n{}"),
    ("indented", "The handshake fails with this key:\n\n{}\n\nAny idea why?"),
    ("escaped", '{"type": "service_account", "private_key": "{}\\n"}'), ("escaped", 'APP_PRIVATE_KEY="{}"'),
    ("joined", 'const key =\n  "{}";'), ("quoted", "On Monday, ops wrote:\n{}\n\nPlease rotate that one."),
    ("cut", "The file starts like this:\n{}\n..."), ("spaced", "ERROR could not parse key: {}"),
]
_KNOWN_TOKENS = [  # usual variable, shape
    ("GITHUB_TOKEN", "ghp_<a36>"), ("GH_TOKEN", "github_pat_11<B20>_<a59>"), ("GH_TOKEN", "ghs_<a36>"),
    ("GITLAB_TOKEN", "glpat-<u20>"), ("AWS_ACCESS_KEY_ID", "AKIA<B16>"), ("AWS_ACCESS_KEY_ID", "ASIA<B16>"),
    ("SLACK_BOT_TOKEN", "xoxb-<d12>-<d13>-<a24>"), ("SLACK_TOKEN", "xoxp-<d12>-<d12>-<d13>-<h32>"),
    ("STRIPE_KEY", "sk_live_<a99>"), ("STRIPE_KEY", "rk_live_<a24>"), ("SIGNING_SECRET", "whsec_<a32>"),
    ("OPENAI_API_KEY", "sk-<a20>T3BlbkFJ<a20>"), ("OPENAI_API_KEY", "sk-proj-<u74>T3BlbkFJ<u74>"),
    ("ANTHROPIC_API_KEY", "sk-ant-api03-<u93>AA"), ("HF_TOKEN", "hf_<a34>"), ("MAPS_KEY", "AIzaSy<u33>"),
    ("GOOGLE_SECRET", "GOCSPX-<u28>"), ("ACCESS_TOKEN", "ya29.<u140>"), ("NPM_TOKEN", "npm_<a36>"),
    ("PYPI_TOKEN", "pypi-AgEIcHlwaS5vcmc<u150>"), ("SENDGRID_API_KEY", "SG.<u22>.<u43>"),
    ("MAILGUN_KEY", "key-<h32>"), ("DO_TOKEN", "dop_v1_<h64>"), ("SHOPIFY_TOKEN", "shpat_<h32>"),
    ("BOT_TOKEN", "<n1><d9>:AA<u33>"), ("VAULT_TOKEN", "hvs.<u90>"), ("DOCKER_TOKEN", "dckr_pat_<u27>"),
    ("DATABRICKS_TOKEN", "dapi<h32>"), ("JIRA_TOKEN", "ATATT3<u170>=<h8>"), ("LINEAR_KEY", "lin_api_<a40>"),
    ("ID_TOKEN", "<jwt>"), ("SESSION", "<jwt>"),
]
_KNOWN_TOKEN_TEXTS = [
    "export NAME={}", "NAME={}\nLOG_LEVEL=info", "env:\n  NAME: {}", 'ENV NAME="{}"', 'client = Client("{}")',
    '{"NAME": "{}", "retries": 3}', "const auth = process.env.NAME || '{}';", "| staging | `{}` | ops |",
    "Use {} until the new account is ready.", "docker run -e NAME={} registry.test/app",
    "401 from upstream, called with {}. Has it expired?", 'c := api.NewClient(ctx, "{}")',
]
_GENERIC_TOKENS = ["<h32>", "<h40>", "<h64>", "<a32>", "<a24>", "<u43>", "<b43>=", "<h8>-<h4>-4<h3>-a<h3>-<h12>"]
_TOKEN_TEXTS = [
    "weather:\n  api_key: {}\n  units: metric", '{"clientId": "portal", "clientSecret": "{}"}',
    "[default]\naws_secret_access_key = {}", '[metrics]\ntoken = "{}"', "ENV DD_API_KEY {}",
    'SECRET_KEY = "{}"\nDEBUG = False', "const config = { apiKey: '{}', timeout: 5000 };",
    'const accessToken = "{}"', 'cfg := Config{\n\tAPIKey: "{}",\n}', "oauth.client-secret={}",
    '<add key="ApiKey" value="{}" />', "<authToken>{}</authToken>", "export TWILIO_AUTH_TOKEN={}",
    'curl -H "Authorization: Bearer {}" https://api.example.org/v1/orders', 'headers = {"X-API-Key": "{}"}',
    "GET https://api.example.org/v2/geocode?q=depot&api_key={}&format=json", "deploy --token {} --env prod",
    "The API key for the sandbox is `{}`.", "JWT_SECRET={}", "- name: SEARCH_API_KEY\n  value: {}",
    "AccountName=reports;AccountKey={};EndpointSuffix=storage.test", "sonar.login={}",
    "//registry.example.org/:_authToken={}", 'private static final String API_SECRET = "{}";',
    '{"refresh_token":"{}","expires_in":3600}', "app.config['WEBHOOK_SECRET'] = '{}'",
    "MEILI_MASTER_KEY: {}", "Hello support,\n\nour token ({}) stopped working this morning.",
]
_URL_PASSWORDS = ["<a12>", "<a20>", "<h16>", "<Word><d4>", "<word>-<word>-<d2>", "<a6>%40<a5>", "<l6><d2>"]
_PASSWORDS = [
    "<a16>", "<a10>", "<a5><s1><a4><s1><a3>", "<Word><d4>!", "<Word><Word><d2>", "<word>_<word><d1>",
    "<word>-<word>-<word>", "<word><d3>", "<L1><l4><s1><d3>", "<word><word>", "<h24>",
]
_WORDS = ["maple", "copper", "harbor", "winter", "otter", "lantern", "pickle", "orbit", "velvet", "cactus"]
_URL_TEXTS = [
    "DATABASE_URL=postgres://app:{}@db.example.org:5432/shop", "cache:\n  url: redis://:{}@cache.test:6379/0",
    'create_engine("mysql+pymysql://report:{}@mysql.test/sales")', 'amqp.Dial("amqp://worker:{}@mq.test/")',
    "mongoose.connect('mongodb+srv://api:{}@cluster0.example.org/main?retryWrites=true');",
    "git clone https://ci:{}@git.example.org/team/site.git", "ENV https_proxy=http://build:{}@proxy.test:3128",
    "pip install --index-url https://deploy:{}@pypi.example.org/simple tools",
    "The exports are at ftp://billing:{}@files.example.org/out.", '{"mail": "smtps://alerts:{}@mail.test:465"}',
    "url=jdbc:postgresql://db.test/crm?user=crm&password={}&ssl=true",
    "OperationalError: could not connect to postgresql://etl:{}@warehouse.test/raw",
]
_PASSWORD_TEXTS = [
    "database:\n  user: app\n  password: {}", "environment:\n  - POSTGRES_PASSWORD={}", "smtp_pass: '{}'",
    'MYSQL_ROOT_PASSWORD: "{}"', "- name: DB_PASSWORD\n  value: {}", "ansible_become_pass: {}",
    '{"username": "admin", "password": "{}"}', '{\n  "dbPwd": "{}",\n  "port": 1433\n}',
    "[client]\nuser = backup\npassword = {}", "[ldap]\nbind_password={}", '[smtp]\npassword = "{}"',
    'passphrase = "{}"', "ENV ADMIN_PASSWORD={}", "RUN echo 'deploy:{}' | chpasswd", "DB_PASS={}",
    'conn = psycopg2.connect(host="db.test", user="etl", password="{}")', 'EMAIL_HOST_PASSWORD = "{}"',
    "DATABASES = {'default': {'USER': 'web', 'PASSWORD': '{}'}}", 'requests.get(url, auth=("support", "{}"))',
    'server.login("alerts", "{}")', "auth: { user: 'mailer', pass: '{}' },", "const adminPassword = '{}';",
    'password := "{}"', 'redis.Options{Addr: "cache.test:6379", Password: "{}"}', 'String dbPassword = "{}";',
    "spring.datasource.password={}", "server.ssl.key-store-password={}", "storePassword '{}'",
    "<server>\n  <username>ci</username>\n  <password>{}</password>\n</server>",
    '<property name="password" value="{}"/>', '<user username="manager" password="{}" roles="admin"/>',
    'connectionString="Server=sql.test;Database=crm;User Id=sa;Password={};"', "mysql -u root -p'{}' shop",
    "PGPASSWORD='{}' psql -h db.test -U app", "sshpass -p '{}' ssh deploy@build.test", "requirepass {}",
    "curl -u 'admin:{}' https://search.example.org/_cat/indices", "export RESTIC_PASSWORD='{}'",
    "docker login registry.test --username ci --password '{}'", "CREATE USER report WITH PASSWORD '{}';",
    "CREATE USER 'wiki'@'%' IDENTIFIED BY '{}';", "machine git.example.org login ci password {}",
    "- **Username:** support\n- **Password:** `{}`", "Staging login\nUser: user17\nPassword: {}",
    "The guest Wi-Fi password is {} and changes every month.", "You can sign in with admin / {} for now.",
    "I have reset your password to {}. Please change it.", "| Service | Password |\n|---|---|\n| NAS | {} |",
]
_EMAILS = [
    "support@example.org", "billing.team<d1>@example.org", "user<d2>@mail.example.org", "ops-<l3>@corp.test",
    "user<d2>+orders@shop.test", "Sales_<L2>@Example.org", "<l5><d2>@inbox.test",
]
_EMAIL_TEXTS = [
    "From: Support <{}>\nSubject: Re: invoice", "Questions go to {}.", 'authors = ["Platform team <{}>"]',
    '{"id": 17, "email": "{}"}', "[Write to us](mailto:{}?subject=Help)", "git config user.email {}",
    'LABEL maintainer="{}"', "17,{},active,2024-03-02", "notify:\n  - {}", "<email>{}</email>",
    "550 5.1.1 <{}>: Recipient address rejected", "ADMINS = [('ops', '{}')]", "| On call | {} |",
    "The customer ({}) never got the receipt.", "https://app.example.org/unsubscribe?email={}&list=2",
    "Author: user17 <{}>", "mail.from={}", "Bitte an {} schreiben, danke!",
]
_PHONES = [
    ("(<n1>1<n1>) <n3>-<d4>", "Call the front desk at {} if the door is locked."),
    ("<n1>0<n1>-<n3>-<d4>", "The customer wants a call back on {}."), ("<n1>0<n1>.<n3>.<d4>", "Billing | {}"),
    ("+1 415 <n3> <d4>", "| On call | {} |"), ("+1312<n3><d4>", 'client.messages.create(to="{}", body=text)'),
    ("+1 (646) <n3>-<d4>", "Regards,\nSales\n{}"), ("617<n3><d4>", '{"id": 4, "phone": "{}"}'),
    ("+44 20 7<d3> <d4>", "London office: {}"), ("077<d2> <d6>", "My mobile is {}, text me when it is up."),
    ("+49 30 <n1><d7>", "Tel.: {}"), ("0171 <n1><d6>", "Telefon: {}"), ("+49 (0)89 <n3> <d4>", "Fax {}"),
    ("+33 6 <d2> <d2> <d2> <d2>", "Joignable au {}."), ("01 4<d1> <d2> <d2> <d2>", "Tél. : {}"),
    ("+91 98<d3> <d5>", "WhatsApp {} after hours"), ("+61 4<d2> <d3> <d3>", "escalation:\n  sms: '{}'"),
    ("+81 3-<n4>-<d4>", "<phone>{}</phone>"), ("+55 11 9<d4>-<d4>", "17,user17,{},BR"),
    ("+346<d8>", '<a href="tel:{}">Call us</a>'), ("+86 138 <d4> <d4>", "The supplier is on {}."),
]
_IP_TEXTS = [
    '{} - - [12/Mar/2024:10:02:11 +0000] "GET /login HTTP/1.1" 200 512', "ssh deploy@{}", "allow {}/32;",
    "Failed password for root from {} port 52114 ssh2", "The customer connects from {}.", "| web-2 | {} |",
    '{"event": "login", "client_ip": "{}"}', "X-Forwarded-For: {}", "web1 ansible_host={}",
    "dial tcp {}:443: i/o timeout", 'ALLOWED_HOSTS = ["{}"]', "upstream: http://{}:8080/api",
]
_IP6_TEXTS = ["Last login: Tue Mar 12 09:14 from {}", "remote_addr={} status=403", "Endpoint = [{}]:51820"]
_CARDS = [  # shape without the check digit, digits in each group
    ("4<d14>", (4, 4, 4, 4)), ("51<d13>", (4, 4, 4, 4)), ("37<d12>", (4, 6, 5)), ("4<d14>", (4, 4, 4, 4)),
    ("6011<d11>", (4, 4, 4, 4)), ("55<d13>", (4, 4, 4, 4)), ("23<d13>", (4, 4, 4, 4)),
]
_CARD_TEXTS = [
    "Please charge my card {}, exp 09/27.", '{"card_number": "{}", "cvc": "***"}', "17,user17,{},11/26",
    "Company card: {}", "payment declined pan={} code=51", "<CardNumber>{}</CardNumber>",
    "I was billed twice on {} last week.", "| Travel | {} | 04/28 |", "payment:\n  number: '{}'",
    "Kreditkarte: {}", 'charge(number="{}", amount=1999)',
]
_SSN_TEXTS = [  # separator, text
    ("-", "SSN: {}"), ("-", "My social security number is {}."), ("-", '{"employee": 17, "ssn": "{}"}'),
    ("-", "17,user17,{},1984-06-02"), ("-", "The W-9 shows {}, which payroll rejects."), ("", "ssn={}"),
    ("-", "<TaxId>{}</TaxId>"), (" ", "Social Security No. {}"), ("-", "| Contractor 4 | {} |"),
    ("", "applicant:\n  social_security_number: '{}'"),
]
_IBANS = [
    ("DE", "<d18>"), ("GB", "<L4><d14>"), ("FR", "<d23>"), ("NL", "<L4><d10>"), ("ES", "<d20>"),
    ("IT", "<L1><d22>"), ("CH", "<d17>"), ("BE", "<d12>"), ("PL", "<d24>"), ("AT", "<d16>"), ("NO", "<d11>"),
]
_IBAN_TEXTS = [
    "IBAN: {}", "Please send the refund to {}.", '{"iban": "{}", "currency": "EUR"}', "| Supplier 3 | {} |",
    "<Id><IBAN>{}</IBAN></Id>", "Bankverbindung: IBAN {} BIC folgt", "17;{};240,00;EUR",
    "payout:\n  account: {}", "Our bank details have changed ({}), thanks.", "invoice.iban={}",
    "Virement sur le compte {} avant le 30.",
]
# fmt: on


def _base64url(fields: dict[str, object]) -> str:
    return base64.urlsafe_b64encode(json.dumps(fields, separators=(",", ":")).encode()).decode().rstrip("=")


def _fill(randomly: random.Random, shape: str) -> str:
    def part(slot: re.Match[str]) -> str:
        name, count = slot.groups()
        if count:
            return "".join(randomly.choices(_ALPHABETS[name], k=int(count)))
        if name == "jwt":
            claims = _base64url({"sub": _fill(randomly, "user<d4>"), "exp": randomly.randrange(10**9)})
            return f"{_base64url({'alg': 'HS256', 'typ': 'JWT'})}.{claims}.{_fill(randomly, '<u43>')}"
        word = randomly.choice(_WORDS)
        return word.title() if name == "Word" else word

    return re.sub(r"<([A-Za-z]+)(\d*)>", part, shape)


def _key(randomly: random.Random, layout: str) -> tuple[str, str]:
    """One full line of a key's body, and the key as that layout writes it."""
    label, size, width = randomly.choice(_KEYS)
    body = textwrap.wrap(base64.b64encode(randomly.randbytes(size)).decode(), width)
    lines = [f"-----BEGIN {label}-----", *([""] if "PGP" in label else []), *body, f"-----END {label}-----"]
    if layout == "cut":
        return body[1], "\n".join(lines[: lines.index(body[1]) + 1])
    margin = {"indented": "    ", "quoted": "> "}.get(layout, "")
    between = {"escaped": "\\n", "joined": '\\n" +\n  "', "spaced": " "}.get(layout, "\n")
    return randomly.choice(body[:-1]), between.join(margin + line for line in lines)


def _ip(randomly: random.Random) -> str:
    while True:
        address = ipaddress.IPv4Address(randomly.getrandbits(32))
        if address.is_global and not address.is_multicast:
            return str(address)


def _card(randomly: random.Random) -> str:
    shape, groups = randomly.choice(_CARDS)
    number = _fill(randomly, shape)
    total = sum(sum(divmod(int(digit) * (2 - i % 2), 10)) for i, digit in enumerate(reversed(number)))
    number += str(-total % 10)
    parts = [number[sum(groups[:i]) :][:size] for i, size in enumerate(groups)]
    return randomly.choice(["", "", " ", " ", "-"]).join(parts)


def _iban(randomly: random.Random) -> str:
    country, shape = randomly.choice(_IBANS)
    account = _fill(randomly, shape)
    check = 98 - int("".join(str(int(char, 36)) for char in f"{account}{country}00")) % 97
    return randomly.choice(["", " "]).join(textwrap.wrap(f"{country}{check:02}{account}", 4))


def _cases(randomly: random.Random) -> Iterator[tuple[str, str, str]]:
    """Kind, value and template of each case but the private keys."""
    for name, shape in _KNOWN_TOKENS:
        yield "token", _fill(randomly, shape), randomly.choice(_KNOWN_TOKEN_TEXTS).replace("NAME", name)
    for kind, shapes, texts in [
        ("token", _GENERIC_TOKENS, _TOKEN_TEXTS),
        ("password", _URL_PASSWORDS, _URL_TEXTS),
        ("password", _PASSWORDS, _PASSWORD_TEXTS),
        ("email", _EMAILS, _EMAIL_TEXTS),
        ("ip", ["2a02:<n1><h3>:<n1><h2>::<n1><h3>", "2603" + ":<n1><h3>" * 7], _IP6_TEXTS),
    ]:
        yield from ((kind, _fill(randomly, randomly.choice(shapes)), text) for text in texts)
    yield from (("phone", _fill(randomly, shape), text) for shape, text in _PHONES)
    for kind, make, texts in [
        ("ip", _ip, _IP_TEXTS),
        ("card", _card, _CARD_TEXTS),
        ("iban", _iban, _IBAN_TEXTS),
    ]:
        yield from ((kind, make(randomly), text) for text in texts)
    for separator, text in _SSN_TEXTS:
        area, group, serial = (randomly.randint(1, most) for most in (665, 99, 9999))
        yield "ssn", separator.join([f"{area:03}", f"{group:02}", f"{serial:04}"]), text


def planted(randomly: random.Random) -> Iterator[tuple[str, str, str]]:
    """Yield the kind, the value and a text that holds the value, for each of 220 cases."""
    cases = [(kind, value, text.replace("{}", value)) for kind, value, text in _cases(randomly)]
    for layout, text in _KEY_TEXTS:
        line, key = _key(randomly, layout)
        cases.append(("private_key", line, text.replace("{}", key)))
    for kind, value, text in cases:
        assert value in text, (kind, text)
        yield kind, value, text
