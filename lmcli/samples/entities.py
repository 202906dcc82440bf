"""News-like sentences that name people, organisations and places, as CoNLL."""

from lmcli.samples.composing import Draw, compose, entries

_GIVEN_NAMES = entries("""
    Alice | Omar | Beatriz | Chen | David | Elena | Farid | Grace | Hiro | Ingrid | James | Kavya | Lucas
    Maria | Nadia | Oscar | Priya | Quentin | Rosa | Samuel | Tomas | Uma | Victor | Wanjiru | Xavier | Yuki
    Zainab | Anna | Bruno | Clara | Daniel | Emma | Felix | Gita | Hassan | Irene | John | Karin | Leila
    Michael | Noah | Olga | Peter | Rahul | Sarah | Tariq | Vera | William | Amara | Ben | Carlos | Dina
    Erik | Fatima | George | Hannah | Ivan | Julia | Kofi | Laura | Mei | Nina | Pablo | Ruth | Sofia | Tom
""")
_SURNAMES = entries("""
    Smith | Okafor | Lindqvist | Tanaka | Garcia | Novak | Haddad | Murphy | Patel | Rossi | Kowalski | Nguyen
    Schmidt | Silva | Mensah | Dubois | Kim | Johnson | Ivanova | Brown | Castillo | Yilmaz | Abebe | Larsen
    Walker | Costa | Sharma | Fischer | Moreno | Wang | Bakker | Clarke | Diallo | Evans | Ferreira | Gupta
    Horvat | Ito | Jensen | Khan | Lopez | Miller | Nowak | Osei | Petrov | Quinn | Reyes | Sato | Taylor
    Usman | Vargas | Weber | Young | Zhang | Adams | Bianchi | Cohen | Davis | Eriksen | Foster | Green | Hall
""")
_PLACES = entries("""
    Paris | Lagos | Valparaiso | Tokyo | London | New York | Tallinn | Berlin | Nairobi | Lisbon | Cape Town
    Toronto | Mumbai | Madrid | Buenos Aires | Cairo | Oslo | Sydney | Krakow | Seoul | Chicago | Rome | Hanoi
    Dublin | San Francisco | Vienna | Accra | Lima | Istanbul | Singapore | Bergen | Mexico City | Kenya
    Brazil | Uruguay | Canada | France | Japan | Morocco | India | Germany | New Zealand | Ghana | Spain
    Norway | South Korea | Iceland | Italy | Boston | Athens | Kyoto | Prague | Hong Kong | Geneva | Porto
    Jakarta | Texas | Scotland | Nepal | Amsterdam | Los Angeles | Helsinki | Costa Rica | Egypt
""")
_BRANDS = entries("""
    Acme | Northwind | Brightwell | Corvex | Bluepeak | Dunmore | Everline | Fernhill | Glaston | Helix
    Ironbridge | Juniper | Kestrel | Lumina | Meridian | Norvane | Oakfield | Pinnacle | Quenby | Redwood
    Solvia | Tidewater | Ulverna | Vantor | Westgate | Zentra | Aldergrove | Brixa | Cobalt | Deltona
    Emberly | Foxglove | Granite | Harbourline | Invara | Jetstone | Kinetra | Larkspur | Moonrise | Nimbus
    Orchard | Polaris | Quillon | Riverton | Silverline | Trellis | Upland | Veridian
""")
_BUSINESSES = entries("""
    Bank | Group | Systems | Motors | Labs | Foods | Airlines | Energy | Media | Holdings | Institute
    Foundation | Insurance | Software | Corp | Partners | University | Press
""")

_FRAMES = entries("""
    PER works at ORG in LOC
    PER joined ORG as a JOB
    PER , who lives in LOC , now works at ORG
    PER flew to LOC to meet PER
    ORG opened an office in LOC
    ORG hired PER to lead its THING team
    ORG announced that it has hired PER
    PER was born in LOC and grew up in LOC
    shares of ORG rose after the THING report
    PER said that ORG would cut prices
    investors sold shares of ORG after PER resigned
    the train from LOC to LOC was delayed
    PER , a JOB at ORG , declined to comment
    heavy rain closed roads across LOC
    a JOB at ORG flew from LOC to LOC
    ORG signed a contract with ORG
    Dr. PER gave a talk in LOC
    PER moved to LOC with PER
    we met Dr. PER on the train to LOC
    ORG reported higher profits in LOC
    the mayor of LOC thanked PER for the help
    PER resigned from ORG
    the mayor of LOC said that ORG would open a factory
    I spoke to PER about the THING plan
    ORG , which is based in LOC , bought ORG
    we spent a week in LOC
    PER told reporters that the contract with ORG had ended
    PER told reporters that talks in LOC had gone well
    investors expect ORG to announce a new THING product
    PER lives in LOC but often visits LOC
    my friend PER grew up near LOC
    according to PER , the THING budget is too small
    the chief executive of ORG , PER , arrived in LOC
    workers at ORG voted to strike
    according to PER , workers at ORG want higher pay
    my friend PER sent a postcard from LOC
    PER and PER founded ORG
    flights to LOC were cancelled because of snow
    the company PER founded is based in LOC
    a spokesperson for ORG said the factory near LOC would close
    PER interviewed PER for the radio
    ORG announced a merger with ORG
    PER arrived in LOC and spoke to a spokesperson for ORG
    thousands of people marched through LOC
    Ms. PER has worked for ORG since college
    the court fined ORG for misleading its customers
    the court thanked Ms. PER and fined ORG
    PER won the marathon in LOC
    Mr. PER left ORG and returned to LOC
    the museum in LOC is showing paintings by PER
    Mr. PER won a prize for paintings of the streets of LOC
    customers of ORG complained about the new fees
    PER asked PER to call the office in LOC
    the streets of LOC were quiet
    the chief executive of ORG visits customers across LOC
    ORG is looking for a JOB
    the meeting about the THING budget was cancelled
    nobody expected the THING report to be so long
    our JOB said that the meeting had gone well
    PER wrote a book about the history of LOC
    a JOB from LOC sued ORG
    prices rose again , and customers complained
    PER wrote to ORG to ask about the fees
    PER called to say that the flight to LOC was full
""")
_FILLERS = {
    "JOB": entries("designer | lawyer | researcher | manager | nurse | driver | scientist | teacher | chemist"),
    "THING": entries("sales | research | safety | travel | design | marketing | security | training | health"),
}
_OPENINGS = entries("on Monday , | last year , | in March , | yesterday | earlier this week , | meanwhile ,")
_ENDINGS = entries("on Friday | last week | in October | this morning | two years ago | on Tuesday | today")


def _name(kind: str, draw: Draw) -> str:
    if kind == "LOC":
        return draw.divided(_PLACES)
    if kind == "ORG":
        return draw.divided(_BRANDS) + f" {draw.shared(_BUSINESSES)}" * draw.chance(0.7)
    given, surname = draw.divided(_GIVEN_NAMES), draw.divided(_SURNAMES)
    return f"{given} {surname}" if draw.chance(0.65) else draw.shared([given, surname])


def _sentence(draw: Draw) -> str:
    frame = draw.divided(_FRAMES)
    # Only what has happened takes a date.
    if not {"works", "lives", "is", "has", "visits", "expect", "born", "grew"} & set(frame.split()):
        if draw.chance(0.25):
            frame = f"{draw.shared(_OPENINGS)} {frame}"
        elif draw.chance(0.3):
            frame = f"{frame} {draw.shared(_ENDINGS)}"
    lines = []
    for slot in [*frame.split(), "."]:
        if slot in ("PER", "ORG", "LOC"):
            first, *rest = _name(slot, draw).split()
            lines += [f"{first} B-{slot}\n", *(f"{word} I-{slot}\n" for word in rest)]
        else:
            lines.append(f"{draw.shared(_FILLERS[slot]) if slot in _FILLERS else slot} O\n")
    text = "".join(lines)
    return text[0].upper() + text[1:]


def conll_files() -> dict[str, str]:
    return {split: "\n".join(sentences) for split, sentences in compose(_sentence).items()}
